package main

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
)

func lossOf(t *inMemory) float64 {
	for i, b := range t.net.blocks {
		t.net.forward(b, t.w[i])
	}
	return t.net.loss()
}

// For each block, the slope of the loss along a direction must be what the
// gradient predicts. The larger network has layers of several blocks.
func TestGradientsMatchFiniteDifferences(t *testing.T) {
	for _, params := range []int64{200, 250_000} {
		m := newInMemory(newNetwork(params))
		for range 2 { // the second pass must not see the first
			lossOf(m)
			for i, b := range slices.Backward(m.net.blocks) {
				m.net.backward(b, m.w[i], m.grad[i])
			}
		}
		random := rand.New(rand.NewPCG(1, 2))
		for i, b := range m.net.blocks {
			// A random half of the weights moves uphill, so that the change
			// stands well above rounding.
			w, direction := slices.Clone(m.w[i]), make([]float64, len(m.w[i]))
			var want float64
			for j, g := range m.grad[i] {
				direction[j] = math.Copysign(float64(random.IntN(2)), float64(g))
				want += direction[j] * float64(g)
			}
			at := func(h float64) float64 {
				for j := range w {
					m.w[i][j] = w[j] + float32(h*direction[j])
				}
				return lossOf(m)
			}
			h := 0.01 / float64(b.cols)
			got := (at(h) - at(-h)) / (2 * h)
			if want <= 0 || !(math.Abs(got-want) < 0.002*want) {
				t.Errorf("%d weights, %s: the slope is %g, and the gradient says %g", params, b.name, got, want)
			}
			copy(m.w[i], w)
		}
	}
}

// The expected values follow from the formulas of Kingma and Ba, at each layer's own rate.
func TestAdam(t *testing.T) {
	m := newInMemory(newNetwork(200))
	want, first, second := make([]float64, layers), make([]float64, layers), make([]float64, layers)
	for i := range want {
		want[i] = float64(m.w[i][0])
	}
	for step := 1.0; step <= 3; step++ {
		if _, err := m.train(t.Context(), int(step)); err != nil {
			t.Fatal(err)
		}
		for i, b := range m.net.blocks {
			g := float64(m.grad[i][0])
			first[i], second[i] = 0.9*first[i]+0.1*g, 0.999*second[i]+0.001*g*g
			want[i] -= b.rate * first[i] / (1 - math.Pow(0.9, step)) / (math.Sqrt(second[i]/(1-math.Pow(0.999, step))) + 1e-8)
			if got := float64(m.w[i][0]); math.Abs(got-want[i]) > 1e-6 {
				t.Errorf("step %v: the first weight of %s is %v, want %v", step, b.name, got, want[i])
			}
		}
	}
}

func TestBlocksCoverTheNetwork(t *testing.T) {
	for _, params := range []int64{1, 1000, 1e6, 123_456_789, maxParams} {
		net := newNetwork(params)
		var total int64
		for _, b := range net.blocks {
			if total += int64(b.rows * b.cols); b.rows < 1 || 4*b.rows*b.cols > blockSize {
				t.Fatalf("%d weights: block %+v", params, b)
			}
		}
		if total != net.params || total < params || total > params+params/100+150 || len(net.byName) != len(net.blocks) {
			t.Errorf("%d weights: got %d, and %d in %d blocks of %d names", params, net.params, total, len(net.blocks), len(net.byName))
		}
	}
}

func TestParseParams(t *testing.T) {
	for s, want := range map[string]int64{
		"1": 1, "1000000": 1e6, "1e6": 1e6, "5M": 5e6, "5m": 5e6, "1.1M": 11e5, "250k": 25e4, "7B": 7e9, "1G": 1e9,
		"": 0, "0": 0, "-5": 0, "1.5": 0, "1,5M": 0, "5MB": 0, "M": 0, "1e6M": 0, "11B": 0, "1e30": 0, "inf": 0, "nan": 0,
	} {
		if got, err := parseParams(s); got != want || (err != nil) != (want == 0) {
			t.Errorf("parseParams(%q) = %d, %v; want %d", s, got, err, want)
		}
	}
}
