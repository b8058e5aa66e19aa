package kernel

// AdamBF16 is a whole step of Adam on BF16 weights and gradients, with 8-bit moments.
// It gives the bits of DecodePair, Adam, EncodePair and RoundBF16 on the widened
// numbers. But it is faster, because the divisions and the waits for memory overlap the other work.
//
// The new weights also go to out, which may be w itself. The noise is for the first
// moment, the second moment and the weights. The slices m and v are scratch memory
// of at least a block, and set how many elements it takes at once.
//
// It exists only in assembly. So it takes just the whole blocks, or nothing if Name
// is "go", and returns their number of elements. The rest is for the caller.
func AdamBF16(c *Coefficients, w, grad, out []uint16, mCodes, vCodes []byte, scales []uint32, m, v []float32, noise [3]Noise) (done int) {
	n := vectorBlocks(scales, 2, len(w), len(grad), len(out), len(mCodes), len(vCodes))
	most := vectorPart(len(m), len(v)) / BlockLen * BlockLen
	for done < n && most > 0 {
		count, at := min(most, n-done), int64(done)
		pairs := scales[2*done/BlockLen:][:2*count/BlockLen]
		fusedMomentsVector(count, c, w[done:], grad[done:], mCodes[done:], vCodes[done:], pairs, m, v)
		for i := 0; i < len(pairs); i += 2 {
			pairs[i+1] = Unsigned.fit(pairs[i], pairs[i+1]).scale()
		}
		fusedWeightsVector(count, c, w[done:], out[done:], vCodes[done:], pairs, m, v, uint32(noise[1].At(at)), uint32(noise[2].At(at)))
		encodeRatiosVector(count, mCodes[done:], pairs, m, uint32(noise[0].At(at)))
		done += count
	}
	return done
}
