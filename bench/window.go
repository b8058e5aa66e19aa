package bench

import (
	"fmt"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/handle"
	"github.com/nvmeaio/nvmeaio/pinmem"
)

// A window is the memory through which a file moves, on the host or on a device.
type window interface {
	fill(data pattern, p piece) error
	// wipe comes before a read, as the memory may still hold the right answer.
	wipe(p piece) error
	verify(data pattern, p piece) error
	op(f *aio.File, p piece) *aio.Op
	// transfer moves the first n bytes to or from the start of a file.
	transfer(h *handle.Handle, write bool, path string, n int64) error
	// describe adds what there is to say about the memory.
	describe(s *Setup)
	close() error
}

// A piece is n bytes that lie at off in a file and at at in a window, and the way they go.
type piece struct {
	at, off, n int64
	write      bool
}

type hostWindow struct {
	buffer *pinmem.Buffer
	bytes  []byte
}

func (w hostWindow) close() error      { return w.buffer.Free() }
func (w hostWindow) of(p piece) []byte { return w.bytes[p.at : p.at+p.n] }

func (w hostWindow) fill(data pattern, p piece) error {
	data.fill(w.of(p), p.off)
	return nil
}

func (w hostWindow) wipe(p piece) error {
	clear(w.of(p))
	return nil
}

func (w hostWindow) verify(data pattern, p piece) error { return data.verify(w.of(p), p.off) }

func (w hostWindow) op(f *aio.File, p piece) *aio.Op {
	if p.write {
		return aio.NewWrite(f, w.of(p), p.off)
	}
	return aio.NewRead(f, w.of(p), p.off)
}

func (w hostWindow) transfer(h *handle.Handle, write bool, path string, n int64) error {
	move := h.SyncPread
	if write {
		move = h.SyncPwrite
	}
	_, err := move(w.bytes[:n], path, 0)
	return err
}

func (w hostWindow) describe(s *Setup) {
	if !w.buffer.Locked() {
		s.Notes = append(s.Notes, fmt.Sprint("the buffer is not locked in memory: ", pinmem.ReadStats().LockErr))
	}
}
