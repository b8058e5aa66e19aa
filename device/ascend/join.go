package ascend

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
)

// CommOptions configure a communicator. All its ranks must use the same.
type CommOptions struct {
	// Custom sends and receives through HcclSendCustom and HcclRecvCustom, from
	// an installed custom operator package. Each Comm then takes one Send or
	// Recv, of at most [Comm.MaxSize], and refuses a second.
	Custom bool
}

// NewComms joins devices of this process into one communicator, and returns
// their ends of it: the rank of devices[i] is i. If one rank fails, all do.
// It treats ctx as [Device.Join] does.
func NewComms(ctx context.Context, devices []*Device, opts CommOptions) ([]*Comm, error) {
	if len(devices) == 0 || slices.Contains(devices, nil) {
		return nil, errors.New("ascend: a communicator needs devices, and none of them nil")
	}
	for i, d := range devices {
		if slices.ContainsFunc(devices[:i], func(o *Device) bool { return o.Index() == d.Index() }) {
			return nil, fmt.Errorf("ascend: device %d is given twice", d.Index())
		}
	}
	// Whatever can be refused is refused before the root starts to wait for its ranks.
	l, err := newLink(opts)
	if err != nil {
		return nil, fmt.Errorf("ascend: %w", err)
	}
	if err := startJoins(ctx, devices...); err != nil {
		return nil, err
	}
	root, err := devices[0].RootInfo()
	if err != nil {
		endJoins(devices...)
		return nil, err
	}

	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	comms := make([]*Comm, len(devices))
	var wg sync.WaitGroup
	for rank, d := range devices {
		wg.Go(func() {
			var err error
			if comms[rank], err = d.join(ctx, l, root, rank, len(devices)); err != nil {
				cancel(d.failJoin(rank, len(devices), err))
			}
		})
	}
	wg.Wait()
	if !slices.Contains(comms, nil) {
		return comms, nil
	}
	err = context.Cause(ctx)
	for _, c := range comms {
		if c != nil {
			err = errors.Join(err, c.Close())
		}
	}
	return nil, err
}

// RootInfo starts a communicator that spans processes. One rank calls it, gets
// the bytes to all the others by its own means, and then every rank calls
// [Device.Join] with them.
func (d *Device) RootInfo() (root []byte, err error) {
	lib, err := loadHCCL(false)
	if err == nil {
		err = d.core.Do(func() (err error) {
			root, err = lib.rootInfo()
			return err
		})
	}
	return root, d.core.Fail("root info", err)
}

// Join makes d the given rank, from 0 to ranks - 1, of the communicator that
// root describes. It waits for all other ranks, and does not keep root. Joins on
// one NPU take turns, so all processes must join their communicators in one order.
//
// When ctx ends, Join returns at once. HCCL cannot be interrupted there, so the
// device's Close then waits until the others come or HCCL_CONNECT_TIMEOUT passes.
func (d *Device) Join(ctx context.Context, root []byte, rank, ranks int, opts CommOptions) (_ *Comm, err error) {
	var l link
	switch {
	case len(root) != rootInfoSize:
		err = fmt.Errorf("the root info has %d bytes, not %d", len(root), rootInfoSize)
	case rank < 0 || rank >= ranks || ranks > math.MaxInt32:
		err = errors.New("no such rank")
	default:
		l, err = newLink(opts)
	}
	if err != nil {
		return nil, d.failJoin(rank, ranks, err)
	}
	if err := startJoins(ctx, d); err != nil {
		return nil, err
	}
	c, err := d.join(ctx, l, root, rank, ranks)
	return c, d.failJoin(rank, ranks, err)
}

func (d *Device) failJoin(rank, ranks int, err error) error {
	return d.core.Fail(fmt.Sprintf("join as rank %d of %d", rank, ranks), err)
}

// join comes after startJoins, and ends d's turn when HCCL has returned.
func (d *Device) join(ctx context.Context, l link, root []byte, rank, ranks int) (_ *Comm, err error) {
	c := &Comm{device: d, link: l, rank: rank, ranks: ranks, turn: make(chan struct{}, 1)}
	if c.thread, c.stopThread, err = d.core.NewThread(); err != nil {
		endJoins(d)
		return nil, err
	}
	c.life, c.end = context.WithCancel(context.Background())
	c.turn <- struct{}{} // so that Close waits for the join
	if !d.comms.add(c) {
		c.end()
		endJoins(d)
		return nil, errors.Join(errCommClosed, c.stopThread())
	}

	root = slices.Clone(root)
	joined := make(chan error, 1)
	go func() {
		defer func() { <-c.turn }()
		defer endJoins(d)
		joined <- c.thread.Do(func() (err error) {
			if c.life.Err() != nil {
				return errCommClosed
			}
			c.handle, err = c.link.join(root, rank, ranks)
			return err
		})
	}()
	select {
	case err := <-joined:
		if err != nil {
			return nil, errors.Join(err, c.Close())
		}
		return c, nil
	case <-ctx.Done():
		go func() { _ = c.Close() }() // nobody is left to tell
		return nil, ctx.Err()
	}
}

// A commSet holds a device's open communicators.
type commSet struct {
	mu     sync.Mutex
	closed bool
	open   []*Comm
}

func (s *commSet) add(c *Comm) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.closed {
		s.open = append(s.open, c)
	}
	return !s.closed
}

func (s *commSet) remove(c *Comm) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.open = slices.DeleteFunc(s.open, func(o *Comm) bool { return o == c })
}

func (s *commSet) close() (err error) {
	s.mu.Lock()
	s.closed = true
	open := slices.Clone(s.open)
	s.mu.Unlock()
	for _, c := range open {
		c.end() // all stop before any is waited for
	}
	for _, c := range open {
		err = errors.Join(err, c.Close())
	}
	return err
}
