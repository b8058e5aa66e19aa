package optim

import (
	"fmt"
	"math"
)

// The limits of a loss scale keep it and its inverse normal in F32.
const leastScale, mostScale = 0x1p-64, 0x1p64

// current returns the scale that the next gradients have.
func (s *LossScale) current(c counters) float64 {
	if !s.Dynamic || c[scaleCounter] == 0 {
		return s.Initial
	}
	return max(math.Float64frombits(uint64(c[scaleCounter])), s.Min) // a resume may have raised Min
}

// advance changes the counters as a step with or without an overflow does.
func (s *LossScale) advance(c counters, overflow bool) (err error) {
	if !s.Dynamic {
		return nil
	}
	scale := s.current(c)
	switch {
	case !overflow:
		// DeepSpeed doubles at the step after each full window.
		doubles := c[cleanCounter] > 0 && c[cleanCounter]%s.Window == 0
		if doubles {
			scale = min(2*scale, mostScale)
		}
		if doubles || s.Consecutive {
			c[overflowCounter] = 0
		}
	case c[overflowCounter]+1 < s.Hysteresis:
		c[overflowCounter]++
	case scale <= s.Min:
		err = fmt.Errorf("%w, %v", ErrOverflow, scale)
	default:
		scale = max(scale/2, s.Min)
	}
	c[cleanCounter]++
	if overflow {
		c[cleanCounter] = 0
	}
	c[scaleCounter] = int64(math.Float64bits(scale))
	return err
}

// validScale reports whether bits can be the value of scaleCounter.
func validScale(bits int64) bool {
	scale := math.Float64frombits(uint64(bits))
	return bits == 0 || leastScale <= scale && scale <= mostScale
}
