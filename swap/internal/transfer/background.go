package transfer

import (
	"context"
	"time"
)

// A Background has the time of asynchronous calls of one direction. That time holds up
// nobody by itself, but it says what a wait for those calls was for. It is safe for concurrent use.
type Background struct {
	Times
	Disk Activity // ReadWait or WriteWait
}

// Explain runs wait, which returns how long it has waited for these calls. It divides
// that time as the calls have spent theirs meanwhile. What they leave unexplained is the disk's.
func (b *Background) Explain(wait func() time.Duration) Split {
	before := b.Split()
	waited := wait()
	meanwhile := b.Split()
	for a := range meanwhile {
		meanwhile[a] -= before[a]
	}
	parts := meanwhile.ScaledTo(waited)
	parts[b.Disk] += waited - parts.Total()
	return parts
}

// Await runs wait, a wait for these calls, and adds its time to the callers' times.
func (b *Background) Await(ctx context.Context, callers *Times, wait func()) {
	w := callers.Stopwatch(ctx, 1)
	w.countAll(b.Explain(func() time.Duration { return w.Wait(b.Disk, wait) }))
}
