package aio

import (
	"errors"
	"io"
	"slices"
	"sync/atomic"
	"time"

	"github.com/nvmeaio/nvmeaio/device"
	"github.com/nvmeaio/nvmeaio/internal/pinned"
	"github.com/nvmeaio/nvmeaio/internal/treap"
)

// An Op describes one transfer, and is submitted once.
//
// Its memory belongs to the op from Submit until Wait returns or Done is
// closed: leave a write's memory unchanged, and do not touch a read's at all.
// Wait and Done are safe for concurrent use.
type Op struct {
	file     *File
	buf      []byte
	dev      device.Memory
	copiers  *copiers // of dev, once the op has queued work for it
	off, end int64    // the range of the file
	write    bool
	onDevice bool
	class    class
	// window, if not 0, has the op staged although its memory is aligned. It then
	// waits while the kernel has this many staged bytes of its flow.
	window    int32
	submitted time.Duration // by the clock of Times

	state atomic.Uint32
	done  atomic.Pointer[chan struct{}] // made on demand: most ops of a batch are never slept on

	// The rest is guarded by the engine's mutex until the op has ended.
	err     error
	reached int64 // every byte below this offset has moved, or still may
	pending int   // queued spans, and requests under way
	lease   *pinned.Lease
	batch   *batch
	turn    chan struct{} // only for a barrier: closed when it may go ahead

	node  treap.Node // in the inode's running reads or writes
	link  link[Op]   // in the inode's fresh or blocked ops
	spans span       // the first of a chain
}

// The states of an Op.
const (
	opNew = iota
	opSubmitted
	opEnded
)

// NewRead describes a read of len(p) bytes at offset off of f into p. A read
// that meets the end of the file may use all of p as scratch space.
func NewRead(f *File, p []byte, off int64) *Op {
	return &Op{file: f, buf: p, off: off}
}

// NewWrite describes a write of p at offset off of f. If the write fails or is
// cancelled, the contents of its range are undefined, and the file may have
// grown to include it.
func NewWrite(f *File, p []byte, off int64) *Op {
	return &Op{file: f, buf: p, off: off, write: true}
}

// NewDeviceRead is NewRead for all of m. Use device.Section for a part of it.
// The copies to the device run while the disk reads on.
func NewDeviceRead(f *File, m device.Memory, off int64) *Op {
	return &Op{file: f, dev: m, off: off, onDevice: true}
}

// NewDeviceWrite is NewWrite for all of m.
func NewDeviceWrite(f *File, m device.Memory, off int64) *Op {
	return &Op{file: f, dev: m, off: off, onDevice: true, write: true}
}

var closedChan = func() *chan struct{} {
	c := make(chan struct{})
	close(c)
	return &c
}()

// Done returns a channel that is closed when the op has ended.
func (op *Op) Done() <-chan struct{} {
	if op == nil {
		return *closedChan
	}
	if op.done.Load() == nil {
		c := make(chan struct{})
		op.done.CompareAndSwap(nil, &c)
	}
	return *op.done.Load()
}

// Wait returns when the op has ended and nothing touches its memory any more,
// even if its context was cancelled earlier. It can be called again.
//
// The count is that of the leading bytes that were moved, and is short only
// with an error. A read that meets the end of the file returns io.EOF itself,
// as an io.ReaderAt does. An op that Submit refused returns Submit's error,
// and any other failure is an *Error.
func (op *Op) Wait() (int, error) {
	if op == nil {
		return 0, errNilOp
	}
	switch op.state.Load() {
	case opNew:
		return 0, errNotSubmitted
	case opSubmitted:
		<-op.Done()
	}
	return int(op.reached - op.off), op.err
}

// WaitAll waits for every op and returns their errors, joined, each of which
// names its file and offset. It wakes less often than a loop over Wait.
func WaitAll(ops ...*Op) error {
	var errs []error
	// Ops end roughly in order, so after the last there is little left to wait for.
	for _, op := range slices.Backward(ops) {
		_, err := op.Wait()
		if err == io.EOF { //nolint:errorlint // only the bare one lacks its place
			err = op.errorAt(op.reached, err)
		}
		// The ops of a refused batch all carry the same error.
		if err != nil && (len(errs) == 0 || !errors.Is(errs[len(errs)-1], err)) {
			errs = append(errs, err)
		}
	}
	slices.Reverse(errs)
	return errors.Join(errs...)
}

func (op *Op) errorAt(off int64, err error) error {
	e := &Error{Op: "read", Path: op.file.Name(), Offset: off, Err: err}
	if op.write {
		e.Op = "write"
	}
	return e
}

// memory returns the caller's bytes for a range of the file.
func (op *Op) memory(off, end int64) []byte { return op.buf[off-op.off : end-op.off] }

// publish hands the result and the memory back to the caller.
func (op *Op) publish() {
	op.lease.Release()
	op.buf, op.dev, op.lease = nil, nil, nil
	op.state.Store(opEnded)
	if c := op.done.Swap(closedChan); c != nil {
		close(*c)
	}
}
