package aio

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"slices"

	"github.com/nvmeaio/nvmeaio/internal/pinned"
	"github.com/nvmeaio/nvmeaio/internal/timing"
)

// maxOffset leaves room to round any range up to a block.
const maxOffset = math.MaxInt64 - 2*maxBlockSize

// Submit queues ops in order and returns without waiting for room or for I/O.
//
// It takes all the ops or none. Refused ops end with the error that Submit
// returns. When ctx ends, the work that has not reached the kernel is dropped,
// and the ops that it belonged to fail with ctx's error.
func (e *Engine) Submit(ctx context.Context, ops ...*Op) error {
	if err := e.accept(ctx, ops); err != nil {
		return err
	}
	defer e.unlock()
	var b *batch
	if ctx.Done() != nil && len(ops) > 0 {
		b = &batch{ops: slices.Clone(ops), left: len(ops)}
		b.stop = context.AfterFunc(ctx, func() { e.cancel(ctx, b) })
	}
	for _, op := range ops {
		op.batch = b
		e.enter(op)
	}
	return nil
}

// Do submits ops and waits for all of them, as WaitAll does.
func (e *Engine) Do(ctx context.Context, ops ...*Op) error {
	if err := e.Submit(ctx, ops...); err != nil {
		return err
	}
	return WaitAll(ops...)
}

// accept takes over ops and returns with e.mu held, or refuses them all.
func (e *Engine) accept(ctx context.Context, ops []*Op) error {
	var err error
	claimed := ops
	for i, op := range ops {
		if op != nil && op.state.CompareAndSwap(opNew, opSubmitted) {
			if err != nil {
				claimed = append(claimed, op)
			}
		} else if err == nil {
			claimed = slices.Clone(ops[:i])
			if err = errReused; op == nil {
				err = errNilOp
			}
		}
	}
	if err == nil {
		err = e.prepareAll(ctx, ops)
	}
	if err == nil {
		e.mu.Lock()
		if err = e.checkOpen(ops); err == nil {
			return nil
		}
		e.mu.Unlock()
	}
	for _, op := range claimed {
		op.reached, op.err = op.off, err
		op.publish()
	}
	return err
}

func (e *Engine) prepareAll(ctx context.Context, ops []*Op) error {
	if ctx == nil {
		return errNilContext
	}
	cancelled := contextError(ctx)
	var near *pinned.Lease
	submitted := timing.Now()
	for _, op := range ops {
		op.submitted = submitted
		err := cancelled
		if err == nil {
			err = e.prepare(op, near)
		}
		if err != nil {
			return op.errorAt(op.off, err)
		}
		near = op.lease
	}
	if e.log != nil && near != nil {
		e.logUnlocked()
	}
	classify(ops)
	gather(ops)
	return nil
}

// classify sets the class of each op of one Submit.
func classify(ops []*Op) {
	size, left := classSmall, int64(smallWork)
	for _, op := range ops {
		if left -= op.end - op.off; left < 0 {
			size = 0
			break
		}
	}
	for _, op := range ops {
		if op.class = size; op.write {
			op.class |= classWrite
		}
	}
}

// prepare checks op and does the part of its set-up that needs no lock.
func (e *Engine) prepare(op *Op, near *pinned.Lease) (err error) {
	n := int64(len(op.buf))
	if op.onDevice {
		if op.dev, n, err = identify(op.dev); err != nil {
			return err
		}
	}
	switch {
	case op.file == nil:
		return fmt.Errorf("op has no file: %w", fs.ErrInvalid)
	case op.file.engine != e:
		return fmt.Errorf("file belongs to another engine: %w", fs.ErrInvalid)
	case op.off < 0:
		return fmt.Errorf("negative offset: %w", fs.ErrInvalid)
	case op.off > maxOffset-n:
		return fmt.Errorf("%d bytes reach beyond the largest offset: %w", n, fs.ErrInvalid)
	}
	op.end = op.off + n
	op.reached = op.end
	if n > 0 && !op.onDevice {
		op.lease = pinned.AcquireNear(op.buf, near)
	}
	if op.write && op.file.writable && n > 0 && (op.off|op.end)&(op.file.align-1) != 0 {
		return op.file.openBuffered()
	}
	return nil
}

func (e *Engine) checkOpen(ops []*Op) error {
	for _, op := range ops {
		if err := op.file.usable(); err != nil {
			return op.errorAt(op.off, err)
		}
	}
	if !e.open {
		return fmt.Errorf("aio: %w", errEngineClosed)
	}
	return nil
}

// enter puts an accepted op in line.
func (e *Engine) enter(op *Op) {
	f := op.file
	e.number(op)
	switch {
	case op.write && !f.writable:
		op.fail(op.off, errReadOnly)
	case !op.write && !f.readable && op.turn == nil:
		op.fail(op.off, errWriteOnly)
	case op.end > op.off:
		if f.inode.admit(op) {
			e.start(op)
		}
		return
	}
	e.retire(op)
}

// number gives op its place in the order, and keeps its file open until retire.
func (e *Engine) number(op *Op) {
	op.file.hold()
	e.sequence++
	op.node.ID = e.sequence
}

// A batch is the ops of one Submit whose context can end.
type batch struct {
	ops  []*Op
	left int
	stop func() bool
	err  error // set once the context has ended
}

var errNilContext = errors.New("aio: nil context")

func contextError(ctx context.Context) error {
	if ctx == nil {
		return errNilContext
	}
	err := ctx.Err()
	if err == nil {
		return nil
	}
	if cause := context.Cause(ctx); !errors.Is(err, cause) {
		return fmt.Errorf("%w: %w", err, cause)
	}
	return err
}

func (e *Engine) cancel(ctx context.Context, b *batch) {
	err := contextError(ctx)
	e.mu.Lock()
	defer e.unlock()
	b.err = err
	e.dropCancelledCopies()
	// From the back, so that no op starts only to be cancelled next.
	for _, op := range slices.Backward(b.ops) {
		if op.state.Load() == opEnded {
			continue
		}
		if op.link.list == &op.file.inode.blocked {
			op.fail(op.off, err)
		}
		for s := &op.spans; s != nil; s = s.sibling {
			if s.link.list != nil {
				op.fail(s.off, err)
			}
		}
		e.endIfIdle(op)
	}
	var last *inode
	for _, op := range b.ops {
		if in := op.file.inode; in != last && op.state.Load() != opEnded {
			e.dropCancelled(in)
			last = in
		}
	}
}

// dropCancelled ends the requests that wait for a lane and serve only cancelled ops.
func (e *Engine) dropCancelled(in *inode) {
	for fl := in.flows; fl != nil; fl = fl.sibling {
		for r := fl.ready.front(); r != nil; {
			following := r.link.following()
			if r.abandoned() {
				r.link.remove()
				r.skipCancelled()
				e.credit(r)
			}
			r = following
		}
	}
}

// fail records that the byte at off will not move, and drops the queued work
// from there on. The lowest such offset decides the op's result.
func (op *Op) fail(off int64, err error) {
	if op.err == nil || off < op.reached {
		op.reached, op.err = off, err
	}
	for s := &op.spans; s != nil; s = s.sibling {
		if s.link.list != nil && s.off >= off {
			s.dequeue()
		}
	}
}

// endIfIdle ends op once nothing is queued or under way for it.
func (e *Engine) endIfIdle(op *Op) {
	if op.pending > 0 {
		return
	}
	in := op.file.inode
	in.leave(op)
	e.retire(op)
	in.unblock(e)
}

// retire ends an op that is in no queue.
func (e *Engine) retire(op *Op) {
	if op.turn == nil {
		e.count(op)
	}
	if op.err != nil && op.err != io.EOF { //nolint:errorlint // an io.ReaderAt returns it bare
		op.err = op.errorAt(op.reached, op.err)
	}
	if b := op.batch; b != nil {
		op.batch = nil
		if b.left--; b.left == 0 {
			b.stop()
		}
	}
	e.staging.leave(op)
	op.file.release()
	op.publish()
}

func (e *Engine) count(op *Op) {
	e.stats.Ops++
	if op.err != nil {
		e.stats.Errors++
	}
	if op.write {
		e.stats.BytesWritten += op.reached - op.off
	} else {
		e.stats.BytesRead += op.reached - op.off
	}
}
