package transfer

import (
	"sync"
	"sync/atomic"
)

// InParallel calls do for 0 to n-1, and starts the calls in that order. The caller's
// goroutine takes part, and others join it up to the given number of cores.
func InParallel(n, cores int, do func(i int)) {
	// A goroutine for each call would leave a core idle between two calls.
	var next atomic.Int64
	work := func() {
		for i := int(next.Add(1)) - 1; i < n; i = int(next.Add(1)) - 1 {
			do(i)
		}
	}
	var others sync.WaitGroup
	for range min(n, cores) - 1 {
		others.Go(work)
	}
	work()
	others.Wait()
}
