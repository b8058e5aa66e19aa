package main

// kernelLoops follow the Go loops in package kernel, which explain the arithmetic.
// The loops over blocks are in bits8.go.
var kernelLoops = []loop{
	{"adam", "c *Coefficients, w, m, v, grad []float32", adam},
	{"lion", "c *Coefficients, w, m, grad []float32", lion},
	{"adagrad", "c *Coefficients, w, sum, grad []float32", adagrad},
	{"sgd", "c *Coefficients, w, m, grad []float32", sgd},
	{"add", "dst, src []float32", addSlices},
	{"squares", "s *Squares, x []float32", squares},
	{"roundBF16", "dst []uint16, src []float32, noise uint32", roundBF16},
	{"ranges", "ranges []uint32, x []float32", ranges},
	{"encode", "codes []byte, scales []uint32, x []float32, sign, noise uint32", encode},
	{"decode", "x []float32, codes []byte, scales []uint32, sign uint32", decode},
	{"encodeSecond", "codes []byte, scales []uint32, m, v []float32, noise uint32", encodeSecond},
	{"encodeRatios", "codes []byte, scales []uint32, ratios []float32, noise uint32", encodeRatios},
	{"decodePair", "m, v []float32, mCodes, vCodes []byte, scales []uint32", decodePair},
}

func (f *function) flush(x vector, least string) vector {
	bits := f.bitsOf(least)
	if bits&(bits-1) != 0 {
		panic(least + " has more than one bit")
	}
	return f.doIf(f.compare(shareBits, x, f.constant(signBit-bits)), move, x)
}

func (f *function) clamp(x vector, most string) vector {
	return f.withSign(f.do(minimum, f.magnitude(x), f.named(most)), x)
}

// mix returns a*x + b*y.
func (f *function) mix(a, x, b, y vector) vector {
	return f.do(addF, f.do(mulF, a, x), f.do(mulF, b, y))
}

// update emits the loop that all algorithms share. From the weights and their
// gradients, step stores the moments and returns the new weights.
func (f *function) update(least, most string, step func(w, g vector) vector) {
	c, weights, grad := f.fields("c", "GradScale", "L2"), f.array("w", word), f.array("grad", word)
	f.each(f.length(), func() {
		w := f.get(weights)
		g := f.mix(c["GradScale"], f.get(grad), c["L2"], w)
		magnitude := f.magnitude(g)
		counts := f.compare(atLeastF, magnitude, f.named(least))
		f.put(weights, step(w, f.doIf(counts, move, f.withSign(f.do(minimum, magnitude, f.named(most)), g))))
	})
}

func adam(f *function) {
	c := f.fields("c", "Decay", "Rate", "Gain1", "Beta2", "Gain2", "RootScale", "Eps")
	m, v := f.array("m", word), f.array("v", word)
	f.update("leastSquared", "mostSquared", func(w, g vector) vector {
		second := f.mix(c["Beta2"], f.flush(f.get(v), "leastSecond"), f.do(mulF, c["Gain2"], g), g)
		f.put(v, second)
		divisor := f.do(addF, f.do(mulF, f.do(sqrtF, second), c["RootScale"]), c["Eps"])
		first := f.flush(f.get(m), "leastFirst")
		first = f.do(addF, first, f.do(mulF, c["Gain1"], f.do(subF, g, first)))
		f.put(m, first)
		return f.do(subF, f.do(mulF, w, c["Decay"]), f.do(mulF, c["Rate"], f.do(divF, first, divisor)))
	})
}

func lion(f *function) {
	c, m := f.fields("c", "Decay", "Rate", "Beta1", "Gain1", "Beta2", "Gain2"), f.array("m", word)
	f.update("leastFirst", "mostMoment", func(w, g vector) vector {
		first := f.flush(f.get(m), "leastFirst")
		sign := f.do(and, f.mix(c["Beta1"], first, c["Gain1"], g), f.constant(signBit))
		f.put(m, f.mix(c["Beta2"], first, c["Gain2"], g))
		return f.do(subF, f.do(mulF, w, c["Decay"]), f.do(xor, c["Rate"], sign))
	})
}

func adagrad(f *function) {
	c, sums := f.fields("c", "Rate", "Eps"), f.array("sum", word)
	f.update("leastSquared", "mostSquared", func(w, g vector) vector {
		sum := f.clamp(f.do(addF, f.flush(f.get(sums), "leastSecond"), f.do(mulF, g, g)), "mostMoment")
		f.put(sums, sum)
		return f.do(subF, w, f.do(mulF, c["Rate"], f.do(divF, g, f.do(addF, f.do(sqrtF, sum), c["Eps"]))))
	})
}

func sgd(f *function) {
	c, m := f.fields("c", "Rate", "Beta1", "Beta2", "Gain2"), f.array("m", word)
	f.update("leastFirst", "mostMoment", func(w, g vector) vector {
		buffer := f.clamp(f.do(addF, f.do(mulF, c["Beta1"], f.flush(f.get(m), "leastFirst")), g), "mostMoment")
		f.put(m, buffer)
		return f.do(subF, w, f.do(mulF, c["Rate"], f.mix(c["Beta2"], buffer, c["Gain2"], g)))
	})
}

func addSlices(f *function) {
	dst, src := f.array("dst", word), f.array("src", word)
	f.each(f.length(), func() { f.put(dst, f.do(addF, f.get(dst), f.get(src))) })
}

func squares(f *function) {
	s, x := f.pointer("s"), f.array("x", word)
	vectorBytes := 4 * f.lanes()
	sums := make([]vector, 8*groupLen/vectorBytes)
	for i := range sums {
		sums[i] = f.load(word, s, i*vectorBytes)
	}
	f.each(f.length(), func() {
		for half := range 2 {
			wide := f.load(asFloat64, x.pointer, f.offset(x)+half*vectorBytes/2)
			f.assign(addD, sums[2*f.part+half], f.do(mulD, wide, wide))
		}
	})
	for i, sum := range sums {
		f.store(word, s, i*vectorBytes, sum)
	}
}

// noise returns a function that gives 32 random bits for each next vector of elements.
func (f *function) noise() func() vector {
	stride := f.bitsOf("noiseStride")
	step := stride * uint32(f.lanes())
	// It starts one vector early. From h to h+step, h(2h+1) grows by 4*step*h + step(2*step+1).
	h := f.do(add, f.scalar("noise"), f.sequence(-step, stride))
	bits := f.do(mul, h, f.do(add, f.do(add, h, h), f.constant(1)))
	growth := f.do(add, f.do(mul, h, f.constant(4*step)), f.constant(step*(2*step+1)))
	return func() vector {
		f.assign(add, bits, growth)
		f.assign(add, growth, f.constant(4*step*step))
		return bits
	}
}

func roundBF16(f *function) {
	dst, src, noise := f.array("dst", topHalf), f.array("src", word), f.noise()
	f.each(f.length(), func() {
		x := f.get(src)
		rounds := f.compare(greater, f.named("largestBF16"), f.magnitude(x))
		f.put(dst, f.do(add, x, f.doIf(rounds, shiftRight, noise(), f.constant(16))))
	})
}
