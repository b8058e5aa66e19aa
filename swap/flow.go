package swap

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/nvmeaio/nvmeaio/internal/extent"
	"github.com/nvmeaio/nvmeaio/internal/pinned"
	"github.com/nvmeaio/nvmeaio/internal/storefile"
	"github.com/nvmeaio/nvmeaio/pinmem"
)

const (
	waveSize     = 4 << 20
	maxWaves     = 64       // in flight for one flow
	flowScratch  = 32 << 20 // held by one flow
	scratchLimit = 64 << 20 // kept by one store
	// A lone transfer up to this size is made on the caller's thread.
	inlineSize = 256 << 10
)

// A flow moves chunks between memory and the file in one direction, and is the
// only way that tensor bytes take. It submits them in waves and keeps many in
// flight, so that checksums and copies run while the disk works.
//
// A flow belongs to one goroutine at a time. After its first error it does
// nothing more. It must be finished, also after a panic, before the memory
// that was given to it is used again.
type flow struct {
	store  *Store
	ctx    context.Context
	cancel context.CancelFunc
	write  bool
	// damaged, if set, is told of chunks that cannot be read, and the flow goes on.
	damaged func(*entry, error)

	maxScratch int

	filling wave
	flying  []wave
	scratch int // bytes held by all waves
	err     error
}

type wave struct {
	pieces    []piece
	transfers []transfer
	waiters   []waiter
	buffers   []*pinmem.Buffer
	size      int
}

// A piece is a range of whole chunks of one tensor, with their memory.
type piece struct {
	entry     *entry
	off       int64 // in the tensor
	mem       []byte
	tail      []byte // stands in for mem's last, partial block
	transfers int
	deliver   func(p []byte, off int64) error // if set, gets mem once a read is verified
}

func (p *piece) chunks() []storefile.Chunk {
	return p.entry.chunksAt(p.off, int64(len(p.mem)))
}

func (p *piece) chunk(i int) []byte { return p.mem[i*chunkSize : min((i+1)*chunkSize, len(p.mem))] }

func (s *Store) newFlow(ctx context.Context, write bool) *flow {
	f := &flow{store: s, write: write, maxScratch: flowScratch}
	f.ctx, f.cancel = context.WithCancel(ctx)
	return f
}

// unit returns what the length of a transfer is rounded up to. Reads use the
// format's unit, as the file may end with it.
func (f *flow) unit() int {
	if f.write {
		return int(f.store.space.unit)
	}
	return storefile.Unit
}

func (f *flow) fail(err error) {
	if f.err == nil && err != nil {
		f.err = err
		f.cancel()
	}
}

// borrow returns n bytes of pinned memory for the next piece, with capacity to
// the end of their block, or nil after an error.
func (f *flow) borrow(n int) []byte {
	size := extent.RoundUp(n, f.unit())
	for f.err == nil {
		var b *pinmem.Buffer
		var err error
		if f.scratch+size <= f.maxScratch {
			b, err = f.store.scratch.TryGet(size)
		}
		if b == nil && err == nil && f.scratch == 0 {
			// Waiting could deadlock: the pool's holders may be waiting on our caller.
			b, err = pinmem.Alloc(size)
		}
		if f.fail(err); b != nil {
			f.scratch += size
			f.filling.buffers = append(f.filling.buffers, b)
			return b.Bytes()[:n]
		}
		if len(f.flying) == 0 {
			f.launch(false)
		}
		f.land()
	}
	return nil
}

// add queues a piece. If padded is set, the memory from the end of p.mem to
// the end of its block is the flow's to use too.
func (f *flow) add(p piece, padded bool) {
	unit := f.unit()
	direct := p.mem[:extent.RoundDown(len(p.mem), unit)]
	if rest := len(p.mem) - len(direct); rest > 0 && padded {
		direct = p.mem[:len(direct)+unit]
		clear(direct[len(p.mem):]) // or stale memory would reach the disk
	} else if rest > 0 {
		if p.tail = f.borrow(rest); f.write && f.err == nil {
			copy(p.tail, p.mem[len(direct):])
			clear(p.tail[rest:unit])
		}
	}
	if f.err != nil {
		return
	}
	w := &f.filling
	before := len(w.transfers)
	for start, r := range runs(p.chunks(), int64(len(p.mem)), storefile.Unit) {
		end := int(extent.RoundUp(start+r.n, int64(unit)))
		if body := direct[start:min(end, len(direct))]; len(body) > 0 {
			w.transfers = append(w.transfers, transfer{body, r.off})
		}
		if end > len(direct) {
			w.transfers = append(w.transfers, transfer{p.tail[:unit], r.off + int64(len(direct)) - start})
		}
	}
	p.transfers = len(w.transfers) - before
	w.pieces = append(w.pieces, p)
	if w.size += max(len(p.mem), unit); w.size >= waveSize {
		if f.launch(false); len(f.flying) > maxWaves {
			f.land()
		}
	}
}

// addMemory queues the chunks of e from off on that mem covers exactly.
func (f *flow) addMemory(e *entry, off int64, mem []byte, padded bool) {
	// A small, ragged tensor goes through scratch memory whole, so that it
	// merges with its neighbours into one request.
	if n := len(mem); !padded && n > 0 && n <= chunkSize && (uintptr(n)|pinned.Addr(mem))%uintptr(f.unit()) != 0 {
		f.addCopied(e, off, off+int64(n), func(p []byte, _ int64) error {
			if f.write {
				copy(p, mem)
			} else {
				copy(mem, p)
			}
			return nil
		})
		return
	}
	for part := range slices.Chunk(mem, waveSize) {
		if padded {
			part = mem[:len(part)] // with its capacity
		}
		f.add(piece{entry: e, off: off, mem: part}, padded)
		mem, off = mem[len(part):], off+int64(len(part))
	}
}

// addCopied queues the chunks of e from off to end through scratch memory,
// which move fills before a write, or empties after a read, in order.
func (f *flow) addCopied(e *entry, off, end int64, move func(p []byte, off int64) error) {
	for ; off < end; off += waveSize {
		p := piece{entry: e, off: off, mem: f.borrow(int(min(end-off, waveSize)))}
		if f.err != nil {
			return
		}
		if !f.write {
			p.deliver = move
		} else if err := move(p.mem, off); err != nil {
			f.fail(tensorError{e.Name, err})
		}
		f.add(p, true)
	}
}

// launch submits the wave that is being filled. If wait is set, the caller has
// nothing else to do.
func (f *flow) launch(wait bool) {
	s, w := f.store, f.filling
	f.filling = wave{}
	if f.fail(f.ctx.Err()); f.write {
		f.fail(s.intact())
	}
	switch {
	case f.err != nil:
		w.pieces, w.transfers = nil, nil
	case wait && len(w.transfers) == 1 && w.size <= inlineSize:
		move := s.disk.ReadAt
		if f.write {
			move = s.disk.WriteAt
		}
		_, err := move(w.transfers[0].p, w.transfers[0].off)
		w.waiters = []waiter{ended{err}}
	case len(w.transfers) > 0:
		w.waiters = s.disk.submit(f.ctx, f.write, w.transfers)
	}
	f.flying = append(f.flying, w)
	if !f.write {
		return
	}
	for _, p := range w.pieces {
		for i, chunks := 0, p.chunks(); i < len(chunks); i++ {
			chunks[i].Sum = storefile.Checksum(p.chunk(i))
		}
	}
}

// land waits for the oldest wave, and checks and delivers what it has read.
func (f *flow) land() {
	w := f.flying[0]
	f.flying[0], f.flying = wave{}, f.flying[1:]
	defer func() {
		for _, b := range w.buffers {
			f.scratch -= len(b.Bytes())
			f.fail(b.Free())
		}
	}()
	moved := &f.store.bytesRead
	if f.write {
		moved = &f.store.bytesWritten
	}
	errs := make([]error, len(w.waiters))
	for i, waiter := range slices.Backward(w.waiters) { // from the back, to wake only once
		if _, errs[i] = waiter.Wait(); errs[i] == nil {
			moved.Add(int64(len(w.transfers[i].p)))
		}
	}
	for _, p := range w.pieces {
		if f.err != nil {
			return
		}
		var err error
		if i := slices.IndexFunc(errs[:p.transfers], func(err error) bool { return err != nil }); i >= 0 {
			err = errs[i]
		}
		errs = errs[p.transfers:]
		if f.write {
			err = markFull(err)
		} else {
			err = p.verify(err)
		}
		if err != nil && f.damaged != nil && f.ctx.Err() == nil {
			f.damaged(p.entry, err)
			continue
		}
		if err == nil && p.deliver != nil {
			err = p.deliver(p.mem, p.off)
		}
		if err != nil {
			f.fail(tensorError{p.entry.Name, err})
		}
	}
}

// verify completes a piece whose transfers have ended with readErr.
func (p *piece) verify(readErr error) error {
	if errors.Is(readErr, io.EOF) {
		return fmt.Errorf("%w: the file ends before the tensor's data", ErrCorrupt)
	} else if readErr != nil {
		return readErr
	}
	copy(p.mem[len(p.mem)-len(p.tail):], p.tail)
	for i, c := range p.chunks() {
		if c.Offset == 0 {
			clear(p.chunk(i))
		} else if storefile.Checksum(p.chunk(i)) != c.Sum {
			return fmt.Errorf("%w: the chunk at byte %d (file offset %d) fails its checksum", ErrCorrupt, p.off+int64(i)*chunkSize, c.Offset)
		}
	}
	return nil
}

// finish completes all that was queued and returns the first error.
func (f *flow) finish() error {
	if len(f.filling.pieces)+len(f.filling.buffers) > 0 {
		f.launch(len(f.flying) == 0)
	}
	for len(f.flying) > 0 {
		f.land()
	}
	f.cancel()
	return f.err
}

var errAbandoned = errors.New("abandoned")

// run finishes the flow after queue has filled it, even if the caller's code
// panics on the way.
func (f *flow) run(queue func()) error {
	defer func() {
		f.fail(errAbandoned)
		_ = f.finish() // a no-op unless a panic is passing
	}()
	f.fail(f.ctx.Err())
	queue()
	return f.finish()
}
