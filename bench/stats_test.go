package bench

import (
	"math"
	"testing"
	"time"
)

func TestHistogram(t *testing.T) {
	for _, unit := range []time.Duration{1, time.Microsecond, time.Hour} {
		var h histogram
		for i := range time.Duration(1000) {
			h.add((i + 1) * unit)
		}
		for _, q := range []float64{0.01, 0.5, 0.99, 1} {
			if got, want := float64(h.quantile(q)), q*1000*float64(unit); math.Abs(got-want) > 0.008*want {
				t.Errorf("quantile %v in steps of %v is %v; want %v", q, unit, got, want)
			}
		}
	}
	var h histogram
	if h.quantile(0.5) != 0 {
		t.Error("an empty histogram has a median")
	}
	h.add(-1)
	h.add(math.MaxInt64)
	if h.count() != 2 || h.quantile(0.5) != 0 || h.quantile(1) < math.MaxInt64/2 {
		t.Errorf("the extremes give %v and %v", h.quantile(0.5), h.quantile(1))
	}
}

func TestMedian(t *testing.T) {
	if odd, even := median([]float64{9, 1, 2}), median([]float64{9, 1, 2, 4}); odd != 2 || even != 3 {
		t.Errorf("got %v and %v; want 2 and 3", odd, even)
	}
}

func TestFigure(t *testing.T) {
	for v, want := range map[float64]string{0: "0", 0.01234: "0.0123", 1: "1.00", 12.34: "12.3", 123456.7: "123457"} {
		if got := figure(v); got != want {
			t.Errorf("figure(%v) = %s; want %s", v, got, want)
		}
	}
}
