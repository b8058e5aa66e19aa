package optim

import (
	"cmp"
	"fmt"
	"math"
)

// Update is the arithmetic of a step alone, for F32 weights whose state fits in
// memory. It gives the bits that Step gives with F32 moments, on the caller's
// goroutine. Steps count from 1.
//
// The moments start as zeros. Adam and AdamW have two, SGD without Momentum has
// none, and the other algorithms have one. The slices must not overlap, and stay
// the caller's.
//
// Update sees one parameter, so it does not clip, unscale or look for a NaN, and
// takes no settings from Groups. On AMD processors it is several times slower if the
// slices lie a large power of two apart, as they then compete for lines of the cache.
func (c Config) Update(step int64, weights, grad []float32, moments ...[]float32) error {
	if err := c.update(step, weights, grad, moments); err != nil {
		return fmt.Errorf("optim: update: %w", err)
	}
	return nil
}

func (c Config) update(step int64, weights, grad []float32, state [][]float32) error {
	c, err := c.withDefaults()
	if err = cmp.Or(err, checkRange("the step", step, 1, math.MaxInt64)); err != nil {
		return err
	}
	if want := len(c.momentNames()); len(state) != want {
		return fmt.Errorf("got %d moments, but this %v has %d", len(state), c.Algorithm, want)
	}
	for _, s := range append([][]float32{grad}, state...) {
		if len(s) != len(weights) {
			return fmt.Errorf("there are %d weights, but a gradient or moment of %d elements", len(weights), len(s))
		}
	}
	factor, err := c.rateFactor(step)
	if err != nil {
		return err
	}
	r, err := c.rule(step, c.LR*factor, c.WeightDecay, 1)
	if err != nil {
		return err
	}
	var unused []float32
	if len(state) == 0 {
		unused = make([]float32, stripLen)
	}
	// The runtime cannot interrupt assembly, so the calls stay short.
	for from, to := range ranges(len(weights), stripLen) {
		x := moments{unused[:min(len(unused), to-from)]}
		clear(x[0])
		for i, s := range state {
			x[i] = s[from:to]
		}
		r.apply(weights[from:to], x, grad[from:to])
	}
	return nil
}
