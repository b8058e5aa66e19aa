package ascend

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/nvmeaio/nvmeaio/device/internal/accel"
)

var errCommClosed error = accel.ClosedError("the communicator is closed")

// A Comm is one rank's end of an HCCL communicator, from [NewComms] or
// [Device.Join]. It holds a thread and a stream until Close.
//
// It is safe for concurrent use, and runs one transfer at a time. Sends and
// receives between two ranks pair up in order, and the two of a pair must have
// the same size. A send can wait for its receive, so two ranks must not both
// send first.
type Comm struct {
	device      *Device
	rank, ranks int
	thread      *accel.Thread
	stopThread  func() error
	life        context.Context // ends at Close
	end         context.CancelFunc
	closing     sync.Once

	turn   chan struct{} // is full while a call uses the fields below
	link   link
	handle commHandle
	broken error
}

// Rank returns c's rank.
func (c *Comm) Rank() int { return c.rank }

// Ranks returns the number of ranks.
func (c *Comm) Ranks() int { return c.ranks }

// MaxSize returns the most bytes that one transfer can move. That is one less
// than 32 GiB or, for the custom operators, than HCCL_BUFFSIZE (200 MiB by default).
func (c *Comm) MaxSize() int64 { return c.link.maxSize }

// Send sends all of m, which must be on c's Device, to the rank peer. For a part
// of m, use [Device.Wrap].
//
// It does not wait for the caller's kernels: see [Memory.WaitStream].
//
// It returns only when the NPU has no more use for m. When ctx ends, the transfer
// is aborted where CANN and the chip can do so. Elsewhere it goes on until it has
// arrived, which is no error, or until HCCL's timeout. Once a transfer has started
// and failed, the ranks are out of step, and all later ones on c fail.
func (c *Comm) Send(ctx context.Context, m *Memory, peer int) error {
	return c.fail("send to", peer, c.transfer(ctx, true, m, peer))
}

// Recv fills all of m from the rank peer, under the rules of [Comm.Send].
// After a failure the contents of m are undefined.
func (c *Comm) Recv(ctx context.Context, m *Memory, peer int) error {
	return c.fail("receive from", peer, c.transfer(ctx, false, m, peer))
}

func (c *Comm) fail(what string, peer int, err error) error {
	if err == nil || c.device == nil {
		return err
	}
	return c.device.core.Fail(fmt.Sprintf("rank %d: %s rank %d", c.rank, what, peer), err)
}

func (c *Comm) transfer(ctx context.Context, send bool, m *Memory, peer int) error {
	switch {
	case c.device == nil:
		return errCommClosed
	case m == nil:
		return errors.New("nil memory")
	case peer < 0 || peer >= c.ranks || peer == c.rank:
		return fmt.Errorf("not another of the %d ranks", c.ranks)
	}
	select {
	case c.turn <- struct{}{}:
		defer func() { <-c.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := c.interrupted(ctx); err != nil {
		return err
	}
	if c.broken != nil {
		// Not wrapped: an earlier context's end must not pass for this one's.
		return errors.New("an earlier transfer failed: " + c.broken.Error())
	}
	return m.core.Use(&c.device.core, func() error {
		if m.Size() == 0 {
			return nil
		}
		if err := c.link.admit(m.Size()); err != nil {
			return err
		}
		c.broken = c.thread.Do(func() error { return c.run(ctx, send, m, peer) })
		return c.broken
	})
}

func (c *Comm) interrupted(ctx context.Context) error {
	if c.life.Err() != nil {
		return errCommClosed
	}
	return ctx.Err()
}

// Close ends a transfer under way as its context would, and destroys c's end of
// the communicator. Later calls wait for the first and return nil.
func (c *Comm) Close() (err error) {
	if c.device == nil {
		return nil
	}
	c.closing.Do(func() {
		c.end()
		c.turn <- struct{}{}
		defer func() { <-c.turn }()
		err = c.thread.Do(c.destroy)
		err = c.device.core.Fail(fmt.Sprintf("close rank %d", c.rank), errors.Join(err, c.stopThread()))
		c.device.comms.remove(c)
	})
	return err
}
