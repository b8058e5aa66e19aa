package optim

import (
	"context"
	"runtime/trace"
	"time"

	"github.com/nvmeaio/nvmeaio/internal/timing"
)

// Stats counts the work of an Optimizer since New. It is a copy.
type Stats struct {
	Steps, Skipped int64  // the calls of Step that succeeded, and those of them that were skipped
	Last           Result // of the last of them
}

// Times splits the time of an Optimizer's calls of Step and Accumulate. It is a copy.
//
// The parts add up to the time of the calls, however many workers there are.
type Times struct {
	// These are as in swap.Times.
	ReadWait, WriteWait, BudgetWait, Checksums time.Duration

	Arithmetic   time.Duration // the norm, the update and the conversions
	DeviceCopies time.Duration // of gradients and new weights
	SumOverRanks time.Duration // in Config.SumOverRanks, which waits for the slowest rank
	Other        time.Duration // bookkeeping, growing the files and pinning memory
}

// Total returns the sum of the parts.
func (t Times) Total() time.Duration {
	return t.ReadWait + t.WriteWait + t.BudgetWait + t.Checksums + t.Arithmetic + t.DeviceCopies + t.SumOverRanks + t.Other
}

// Stats returns the counters. It does not wait for a running call.
func (o *Optimizer) Stats() Stats {
	if o == nil {
		return Stats{}
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.stats
}

// Times returns the sums over the calls that have ended, also those that failed.
// It does not wait for a running call.
func (o *Optimizer) Times() Times {
	if o == nil {
		return Times{}
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.times
}

func (o *Optimizer) countStep(result Result) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.stats.Steps++
	if o.stats.Last = result; result.Skipped {
		o.stats.Skipped++
	}
}

// timedCall is call for the work that Times counts. It is a task of the execution trace.
func (o *Optimizer) timedCall(ctx context.Context, op string, f func(context.Context) error) error {
	return o.call(ctx, op, func() error {
		ctx, task := trace.NewTask(ctx, "nvmeaio."+op)
		defer task.End()
		before, began := o.Times(), timing.Now()
		o.spent = before
		err := f(ctx)
		counted := o.spent.Total() - before.Total()
		o.spent.Other += max(timing.Now()-began-counted, 0)

		o.mu.Lock()
		defer o.mu.Unlock()
		o.times = o.spent
		return err
	})
}

// measure runs do as a region of the execution trace, and adds its time to sum.
func measure(ctx context.Context, region string, sum *time.Duration, do func()) {
	began := timing.Now()
	trace.WithRegion(ctx, region, do)
	*sum += timing.Now() - began
}
