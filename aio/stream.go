package aio

import (
	"errors"

	"github.com/nvmeaio/nvmeaio/pinmem"
)

// A stream holds at most streamBuffers buffers, each one huge page long.
const (
	streamBufferSize = 2 << 20
	streamBuffers    = 16
)

// A streamRing is the buffers of a stream, allocated as needed.
type streamRing struct {
	all  []*pinmem.Buffer
	idle [][]byte
	busy []streamOp // oldest first
}

type streamOp struct {
	*Op
	buf []byte
}

// take returns an idle or new buffer, or nil if all that it may have are in use.
func (r *streamRing) take() ([]byte, error) {
	if n := len(r.idle); n > 0 {
		buf := r.idle[n-1]
		r.idle = r.idle[:n-1]
		return buf, nil
	}
	if len(r.all) == streamBuffers {
		return nil, nil
	}
	b, err := pinmem.Alloc(streamBufferSize)
	if err != nil {
		return nil, err
	}
	r.all = append(r.all, b)
	return b.Bytes(), nil
}

func (r *streamRing) put(buf []byte) { r.idle = append(r.idle, buf[:streamBufferSize]) }

// oldest waits for the first busy op and hands over its buffer, cut to the bytes moved.
func (r *streamRing) oldest() ([]byte, error) {
	op := r.busy[0]
	r.busy = append(r.busy[:0], r.busy[1:]...)
	n, err := op.Wait()
	return op.buf[:n], err
}

// drain waits for all ops and returns the first failure.
func (r *streamRing) drain() (err error) {
	for len(r.busy) > 0 {
		buf, opErr := r.oldest()
		if r.put(buf); err == nil {
			err = opErr
		}
	}
	return err
}

// free drops the results of the ops, and the memory.
func (r *streamRing) free() (err error) {
	_ = r.drain()
	for _, b := range r.all {
		err = errors.Join(err, b.Free())
	}
	*r = streamRing{}
	return err
}
