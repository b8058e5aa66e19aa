package checkpoint

import (
	"time"

	"github.com/nvmeaio/nvmeaio/swap"
)

// Stats counts the saves and restores of one Repo since Open. It knows nothing of
// other ranks and processes. It is a copy.
type Stats struct {
	Saves, Restores Calls
	Retries         int64 // of requests to a bucket

	// LastStep is the newest checkpoint that the Repo has saved or restored, and LastTime
	// is when its save began. LastTime is the zero Time before the first. A saved step
	// is complete only once all ranks have saved it.
	LastStep int64
	LastTime time.Time
}

// Calls counts the calls of one method. It is a copy.
type Calls struct {
	Running, Succeeded, Failed int64

	Time  time.Duration // of those that have ended
	Bytes int64         // of tensors, as Progress counts them; running and failed calls too
}

// Stats returns the counters. It does not touch the storage.
func (r *Repo) Stats() Stats {
	if r == nil {
		return Stats{}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.stats
	s.Retries = r.retries.Load()
	return s
}

// A countedCall adds one Save or Restore to the Repo's counters.
type countedCall struct {
	repo  *Repo
	calls *Calls
	step  int64
	began time.Time
	saved time.Time // when the step's save began; zero unless the call has succeeded
}

// count begins a call, whose end must follow. It replaces *progress with a
// function that also counts the bytes.
func (r *Repo) count(calls *Calls, step int64, progress *swap.Progress) *countedCall {
	callers, counted := *progress, int64(0)
	*progress = func(done, total int64) {
		r.mu.Lock()
		calls.Bytes, counted = calls.Bytes+done-counted, done
		r.mu.Unlock()
		if callers != nil {
			callers(done, total)
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	calls.Running++
	return &countedCall{repo: r, calls: calls, step: step, began: time.Now()}
}

func (c *countedCall) end() {
	c.repo.mu.Lock()
	defer c.repo.mu.Unlock()
	c.calls.Running--
	c.calls.Time += time.Since(c.began)
	if c.saved.IsZero() {
		c.calls.Failed++
		return
	}
	c.calls.Succeeded++
	if s := &c.repo.stats; c.saved.After(s.LastTime) {
		s.LastStep, s.LastTime = c.step, c.saved
	}
}
