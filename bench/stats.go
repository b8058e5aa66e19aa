package bench

import (
	"math"
	"math/bits"
	"slices"
	"sync/atomic"
	"time"
)

const (
	kib = 1 << 10
	mib = 1 << 20
	gib = 1 << 30
)

// A sample is some work and what it cost.
type sample struct {
	elapsed, cpu time.Duration
	bytes, ops   int64
	count        float64 // whatever a row counts beside time
	peak         float64 // the most that count was on the way, where a row watches that
	steps        int     // of a repository, where a row counts those that were opened
}

// time runs do and adds its wall time and the process's CPU time to s.
func (s *sample) time(do func() error) error {
	cpu, start := cpuTime(), time.Now()
	err := do()
	s.elapsed += time.Since(start)
	s.cpu += cpuTime() - cpu
	return err
}

func (s sample) bytesPerSecond() float64 { return quotient(float64(s.bytes), s.elapsed.Seconds()) }
func (s sample) cpuPerGiB() float64      { return quotient(s.cpu.Seconds(), float64(s.bytes)/gib) }

// quotient is a/b, or 0 where that is undefined: JSON cannot hold NaN.
func quotient(a, b float64) float64 {
	if b == 0 {
		return 0
	}
	return a / b
}

// median needs at least one value.
func median(values []float64) float64 {
	v := slices.Sorted(slices.Values(values))
	return (v[(len(v)-1)/2] + v[len(v)/2]) / 2
}

// Each power of two is cut into 2^histogramBits buckets, which bounds the error at 0.8%.
const histogramBits = 6

// A histogram counts durations in fixed memory. It is safe for concurrent use.
type histogram struct {
	buckets [64 << histogramBits]atomic.Int64
}

func (h *histogram) add(d time.Duration) {
	n := uint64(max(d, 0))
	shift := max(bits.Len64(n)-histogramBits-1, 0)
	h.buckets[shift<<histogramBits+int(n>>shift)].Add(1)
}

func (h *histogram) count() (n int64) {
	for i := range h.buckets {
		n += h.buckets[i].Load()
	}
	return n
}

// quantile returns the duration that the share q of all counted ones do not exceed.
func (h *histogram) quantile(q float64) time.Duration {
	rank := int64(math.Ceil(q * float64(h.count())))
	for i := range h.buckets {
		if rank -= h.buckets[i].Load(); rank <= 0 {
			shift := max(i>>histogramBits-1, 0)
			low := time.Duration(i-shift<<histogramBits) << shift
			return low + 1<<shift/2
		}
	}
	return 0
}
