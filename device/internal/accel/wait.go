package accel

import (
	"context"
	"errors"
	"time"
)

// ErrCapturing refuses a wait that would spoil a capture, and could never end.
var ErrCapturing = errors.New("a graph is being captured from the stream, so its work does not run")

// A Watch follows work that another user of the runtime has queued. Its
// functions are called on the thread of [Driver.Retain].
type Watch struct {
	Done func() (bool, error) // does not block
	Stop func() error         // may be nil
}

// WaitStream waits for the work that is on a caller's stream now.
func (m *Memory) WaitStream(ctx context.Context, stream uintptr) error {
	return m.wait(ctx, "wait for a stream", func() (Watch, error) { return m.d.driver.WatchStream(stream) })
}

// WaitEvent waits for the work before a caller's event.
func (m *Memory) WaitEvent(ctx context.Context, event uintptr) error {
	return m.wait(ctx, "wait for an event", func() (Watch, error) {
		if event == 0 {
			return Watch{}, errors.New("the event is nil")
		}
		return m.d.driver.WatchEvent(event)
	})
}

// wait polls on the host. A wait on our streams would hold up the copies of other
// memory and could not be cancelled, and some of Ascend's copies use no stream.
func (m *Memory) wait(ctx context.Context, what string, start func() (Watch, error)) error {
	d := m.d
	if d == nil {
		return errNoDevice
	}
	return d.Fail(what, m.Use(d, func() error {
		if err := ctx.Err(); err != nil {
			return err
		}
		var w Watch
		err := d.shared.Do(func() (err error) {
			w, err = start()
			return err
		})
		if err != nil {
			return err
		}
		err = Poll(func() (done bool, err error) {
			err = d.shared.Do(func() (err error) {
				done, err = w.Done()
				return err
			})
			if done || err != nil {
				return done, err
			}
			return false, m.Use(d, ctx.Err) // fails once Free or Close has begun
		})
		if w.Stop != nil {
			err = errors.Join(err, d.shared.Do(w.Stop))
		}
		return err
	}))
}

// Poll calls done until it reports true or fails. The pauses grow with the time
// so far, so they add a few percent to a wait of any length.
func Poll(done func() (bool, error)) error {
	for start := time.Now(); ; {
		if ok, err := done(); ok || err != nil {
			return err
		}
		pause(min(time.Since(start)/32, 5*time.Millisecond))
	}
}
