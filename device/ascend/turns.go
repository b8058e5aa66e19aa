package ascend

import (
	"cmp"
	"context"
	"slices"
	"sync"
)

// joinTurns holds a channel for each NPU, by index, which is full during a join.
// HCCL takes one at a time on an NPU, however many Devices have it open.
var joinTurns sync.Map

func (d *Device) joinTurn() chan struct{} {
	turn, _ := joinTurns.LoadOrStore(d.Index(), make(chan struct{}, 1))
	return turn.(chan struct{})
}

// startJoins takes the turns of all devices or none. It takes them in one
// order, since two communicators that each held some would wait for each other.
func startJoins(ctx context.Context, devices ...*Device) error {
	devices = slices.SortedFunc(slices.Values(devices), func(a, b *Device) int { return cmp.Compare(a.Index(), b.Index()) })
	for i, d := range devices {
		if err := d.startJoin(ctx); err != nil {
			endJoins(devices[:i]...)
			return d.core.Fail("join", err)
		}
	}
	return nil
}

func (d *Device) startJoin(ctx context.Context) error {
	if err := cmp.Or(ctx.Err(), d.core.Err()); err != nil {
		return err
	}
	select {
	case d.joinTurn() <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func endJoins(devices ...*Device) {
	for _, d := range devices {
		<-d.joinTurn()
	}
}
