package transfer

import (
	"context"
	"runtime/trace"
	"slices"
	"sync/atomic"
	"time"

	"github.com/nvmeaio/nvmeaio/internal/timing"
)

// An Activity is what a caller of the store spends time on. Package swap describes each.
type Activity int

// The activities.
const (
	Uncounted Activity = iota
	ReadWait
	WriteWait
	BudgetWait
	Function
	Checksums
	Commit
	activities
)

// regionNames are the names of the activities in an execution trace.
var regionNames = [activities]string{
	ReadWait: "nvmeaio.readWait", WriteWait: "nvmeaio.writeWait", BudgetWait: "nvmeaio.bufferWait",
	Function: "nvmeaio.function", Checksums: "nvmeaio.checksums", Commit: "nvmeaio.commit",
}

// A Split is a time for each activity.
type Split [activities]time.Duration

// Add adds each time of other to s.
func (s *Split) Add(other Split) {
	for a, d := range other {
		s[a] += d
	}
}

// Total returns the sum of the times.
func (s Split) Total() (sum time.Duration) {
	for _, d := range s {
		sum += d
	}
	return sum
}

// ScaledTo divides total in the proportions of s. Unless s is empty, the parts add up
// exactly, because the first one gets what rounding leaves over.
func (s Split) ScaledTo(total time.Duration) Split {
	first, sum := slices.IndexFunc(s[:], func(d time.Duration) bool { return d != 0 }), s.Total()
	if first < 0 {
		return s
	}
	for a, d := range s {
		s[a] = time.Duration(float64(total) * float64(d) / float64(sum))
	}
	s[first] += total - s.Total()
	return s
}

// Times adds up what the callers of one store have spent. It is safe for
// concurrent use. A nil Times stands for background work, which holds up no caller.
type Times struct{ spent [activities]atomic.Int64 }

// Split returns the sums so far.
func (t *Times) Split() (s Split) {
	for a := range s {
		s[a] = time.Duration(t.spent[a].Load())
	}
	return s
}

// Measure counts the time of do as a.
func (t *Times) Measure(ctx context.Context, a Activity, do func()) {
	w := t.Stopwatch(ctx, 1)
	defer w.Stop()
	w.Switch(a)
	do()
}

// TopUp completes the count of goroutines that have worked for one caller, who has
// waited for elapsed. Some of them had nothing to do at times, and that time is divided
// like the time that they have counted. It returns the sum of both.
func (t *Times) TopUp(counted Split, elapsed time.Duration) Split {
	w := t.Stopwatch(context.Background(), 1)
	w.countAll(counted.ScaledTo(max(elapsed-counted.Total(), 0)))
	counted.Add(w.Spent)
	return counted
}

// Stopwatch returns a stopped Stopwatch for one of so many goroutines that work
// for one caller. Each counts only its share, and TopUp must follow if there are several.
func (t *Times) Stopwatch(ctx context.Context, goroutines int) Stopwatch {
	return Stopwatch{ctx: ctx, times: t, goroutines: time.Duration(goroutines)}
}

// A Stopwatch follows one goroutine from activity to activity, and marks each as a
// region of the execution trace. It must be stopped on that goroutine.
type Stopwatch struct {
	Spent Split // what it has counted

	ctx        context.Context
	times      *Times
	goroutines time.Duration
	published  Split // the part of Spent that is in times

	current Activity
	since   time.Duration
	region  *trace.Region

	untimedChecksums time.Duration
}

// Switch ends the current activity and begins the next. If they are the same it
// does not read the clock, so a loop over tiny tensors can call it for each.
func (w *Stopwatch) Switch(next Activity) {
	if next != w.current {
		w.switchTo(next)
	}
}

func (w *Stopwatch) switchTo(next Activity) {
	ended := w.current
	d := w.lap(next)
	if ended == Function {
		checksums := min(d, w.untimedChecksums)
		w.Count(Checksums, checksums)
		d, w.untimedChecksums = d-checksums, 0
	}
	w.Count(ended, d)
}

// AddUntimedChecksums moves d, a share as in Spent, from the current Function to
// Checksums. It is for checksums that are too short to be timed one by one.
func (w *Stopwatch) AddUntimedChecksums(d time.Duration) { w.untimedChecksums += d * w.goroutines }

// Exclude takes d, which has passed, out of the current activity.
func (w *Stopwatch) Exclude(d time.Duration) { w.since += d }

// Stop ends the current activity, and brings the store's Times up to date.
func (w *Stopwatch) Stop() {
	w.Switch(Uncounted)
	for a := range activities {
		w.publish(a)
	}
}

// Wait runs wait as the activity a, stops, and returns how long that took. The
// caller counts that time, as only it knows what the wait was for.
func (w *Stopwatch) Wait(a Activity, wait func()) time.Duration {
	w.Switch(a)
	wait()
	return w.lap(Uncounted)
}

// splitWait divides a wait for another goroutine's transfer between the disk and
// that goroutine's checksums, which come last.
func splitWait(waited time.Duration, disk Activity, checksums time.Duration) (s Split) {
	s[Checksums] = min(waited, checksums)
	s[disk] = waited - s[Checksums]
	return s
}

// countAll is Count for each part of s.
func (w *Stopwatch) countAll(s Split) {
	for a, d := range s {
		w.Count(Activity(a), d)
	}
}

// Count adds the goroutine's share of d to a.
func (w *Stopwatch) Count(a Activity, d time.Duration) {
	if a == Uncounted || d == 0 {
		return
	}
	if w.Spent[a] += d / w.goroutines; w.current == Uncounted || w.Spent[a]-w.published[a] >= publishAfter {
		w.publish(a)
	}
}

// publishAfter keeps workers with tiny tiles from all writing to the same counters for each.
const publishAfter = 100 * time.Microsecond

func (w *Stopwatch) publish(a Activity) {
	if d := w.Spent[a] - w.published[a]; d != 0 && w.times != nil {
		w.times.spent[a].Add(int64(d))
		w.published[a] += d
	}
}

// lap begins next, and returns the length of the activity before it.
func (w *Stopwatch) lap(next Activity) time.Duration {
	if timing.Disabled.Load() {
		return 0
	}
	if w.region != nil {
		w.region.End()
		w.region = nil
	}
	if next != Uncounted && trace.IsEnabled() {
		w.region = trace.StartRegion(w.ctx, regionNames[next])
	}
	began := w.since
	w.current, w.since = next, timing.Now()
	return max(w.since-began, 0)
}
