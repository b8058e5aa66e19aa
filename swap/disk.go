package swap

import (
	"context"
	"io"

	"github.com/nvmeaio/nvmeaio/aio"
)

// disk is all that a store asks of its file. Tests put a simulated one in its
// place, which loses what was not synced.
type disk interface {
	io.ReaderAt
	io.WriterAt
	io.Closer
	// submit starts the transfers and returns a waiter for each.
	submit(ctx context.Context, write bool, transfers []transfer) []waiter
	Sync() error
	Size() (int64, error)
	Allocate(off, n int64) error
	Truncate(size int64) error
	Mode() aio.Mode
}

type transfer struct {
	p   []byte
	off int64
}

type waiter interface{ Wait() (int, error) }

// ended is a transfer that is already over.
type ended struct{ err error }

func (e ended) Wait() (int, error) { return 0, e.err }

type engineDisk struct {
	*aio.File
	engine *aio.Engine
}

func (d engineDisk) submit(ctx context.Context, write bool, transfers []transfer) []waiter {
	newOp := aio.NewRead
	if write {
		newOp = aio.NewWrite
	}
	ops, waiters := make([]*aio.Op, len(transfers)), make([]waiter, len(transfers))
	for i, t := range transfers {
		ops[i] = newOp(d.File, t.p, t.off)
		waiters[i] = ops[i]
	}
	_ = d.engine.Submit(ctx, ops...) // refused ops end with its error
	return waiters
}
