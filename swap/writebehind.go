package swap

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"sync"

	"github.com/nvmeaio/nvmeaio/pinmem"
)

// minCharge is the least that a tensor counts against a write-behind budget,
// which thereby bounds the bookkeeping of tiny tensors too.
const minCharge = 16 << 10

// A WriteBehind stores tensors in the background, within a memory budget. It is
// safe for concurrent use, and must be closed. Memory from Alloc is the
// caller's until Put; other memory is the WriteBehind's from Put until Flush.
//
// A tensor that it was given is ordered like one of Store.PutAsync: later
// calls that use the name, and Commit, wait for it.
type WriteBehind struct {
	store   *Store
	ctx     context.Context
	pool    budgetPool
	writing chan struct{} // bounds the puts that run at once

	mu      sync.Mutex
	changed sync.Cond // used fell, or a reason to stop waiting arose
	stop    func() bool
	err     error // why it takes nothing
	running int   // puts
	used    int64
	lent    map[*byte]allocation  // by first byte
	puts    map[*Pending]struct{} // running, or failed since the last Flush
}

// An allocation is memory from Alloc that the caller still has.
type allocation struct {
	buffer *pinmem.Buffer
	size   int64 // without the padding
}

// WriteBehind returns a WriteBehind that holds at most budget bytes (256 MiB
// for 0), counting each tensor as 16 KiB or more. When ctx ends, its
// waits and unfinished puts fail.
func (s *Store) WriteBehind(ctx context.Context, budget int64) *WriteBehind {
	w := &WriteBehind{
		store: s, ctx: ctx, writing: make(chan struct{}, maxAsync),
		lent: make(map[*byte]allocation), puts: make(map[*Pending]struct{}),
	}
	w.changed.L = &w.mu
	if budget, w.err = checkBudget(budget); w.err == nil {
		w.pool = s.pools.writeBehind.take(budget, 0)
	}
	w.stop = context.AfterFunc(ctx, func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.changed.Broadcast()
	})
	return w
}

// Alloc returns a tensor whose Data is pinned memory from the budget, with
// stale contents. It waits while the budget is spent, also if that is by
// tensors that the caller has yet to Put. The caller owns Data until it gives
// the tensor to Put, or until Close.
func (w *WriteBehind) Alloc(info Info) (t Tensor, err error) {
	defer func() {
		if err != nil {
			t, err = Tensor{}, w.wrap(tensorError{info.Name, err})
		}
	}()
	size, err := info.check()
	if err != nil || size == 0 {
		return Tensor{Info: info}, err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := w.usable(); err != nil {
		return t, err
	}
	padded := w.store.padded(size)
	if padded > w.pool.budget {
		return t, fmt.Errorf("%w: it takes %d bytes, and the budget is %d", ErrBudget, padded, w.pool.budget)
	}
	if err := w.charge(padded); err != nil {
		return t, err
	}
	var buffer *pinmem.Buffer
	for buffer == nil && err == nil {
		if buffer, err = w.pool.alloc(padded, w.running > 0); buffer == nil && err == nil {
			w.changed.Wait()
			err = w.usable()
		}
	}
	if err != nil {
		w.refund(padded)
		return t, err
	}
	w.lent[&buffer.Bytes()[0]] = allocation{buffer, size}
	w.pool.regions.add(buffer.Bytes())
	return Tensor{Info: info, Data: buffer.Bytes()[:size:size]}, nil
}

// Put hands t over and returns before it is written. It fails only if it
// refuses t, which then stays the caller's; failures of the write come at Flush.
//
// Memory from Alloc must be put whole. It goes back to the budget and must not
// be used again: it may be lent anew or unmapped, and Put cannot always tell.
// Any other memory must not change until Flush, and counts against the budget
// until it is written: Put waits for that room.
func (w *WriteBehind) Put(t Tensor) error {
	sources, err := sourcesOf([]Tensor{t})
	if err != nil {
		return w.wrap(err)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	var key *byte
	if len(t.Data) > 0 {
		key = &t.Data[0]
	}
	lent, ours := w.lent[key]
	buffer, size := lent.buffer, t.Size()
	switch err = w.usable(); {
	case err != nil:
	case !ours && w.pool.regions.overlap(t.Data):
		err = errors.New("its memory is from Alloc, but was already handed over or is not the whole")
	case !ours:
		err = w.charge(size)
	case size != lent.size:
		err = fmt.Errorf("it has %d of the %d bytes from one Alloc, which must be put whole", size, lent.size)
	default:
		sources[0].data, sources[0].padded = buffer.Bytes()[:size], true
		size = int64(len(buffer.Bytes()))
	}
	if err != nil {
		return w.wrap(tensorError{t.Name, err})
	}

	p := &Pending{done: make(chan struct{}), store: w.store}
	u, err := w.store.beginPut(sources, nil, p)
	if err != nil {
		if !ours {
			w.refund(size)
		}
		return w.wrap(err)
	}
	w.puts[p] = struct{}{}
	delete(w.lent, key)
	w.running++
	go w.write(p, u, buffer, size)
	return nil
}

func (w *WriteBehind) write(p *Pending, u *update, buffer *pinmem.Buffer, size int64) {
	defer w.store.end()
	// First, so that no put holds a place while it waits for one that lacks it.
	_ = awaitAll(context.Background(), u.after)
	w.writing <- struct{}{}
	err := u.run(w.ctx)
	<-w.writing

	w.mu.Lock()
	defer w.mu.Unlock()
	if buffer != nil {
		_ = buffer.Free() // fails only if the caller still uses it, and then it must stay
	}
	if err == nil {
		delete(w.puts, p)
	}
	w.running--
	w.refund(size)
	w.store.finishPut(p, u.entries, err)
}

// Flush waits for all tensors handed over so far, and returns the failures
// since the last Flush. A tensor that failed keeps its old value.
func (w *WriteBehind) Flush() error {
	w.mu.Lock()
	puts := slices.Collect(maps.Keys(w.puts))
	w.mu.Unlock()

	const maxNamed = 8
	var errs []error
	failed := 0
	for _, p := range puts {
		if err := p.Wait(); err != nil {
			if failed++; failed <= maxNamed {
				errs = append(errs, err)
			}
			w.mu.Lock()
			delete(w.puts, p)
			w.mu.Unlock()
		}
	}
	if failed > maxNamed {
		errs = append(errs, fmt.Errorf("and %d more puts failed", failed-maxNamed))
	}
	return errors.Join(errs...)
}

// Close flushes, and takes back the memory of tensors from Alloc that were not
// Put. Later calls return nil.
func (w *WriteBehind) Close() error {
	w.mu.Lock()
	open := w.store != nil && w.err == nil
	if open {
		w.err = fs.ErrClosed
		w.changed.Broadcast()
	}
	w.mu.Unlock()
	if w.stop != nil {
		w.stop()
	}
	err := w.Flush()
	if !open {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, lent := range w.lent {
		err = errors.Join(err, lent.buffer.Free())
	}
	clear(w.lent)
	w.store.pools.writeBehind.give(w.pool)
	return err
}

func (w *WriteBehind) wrap(err error) error {
	if w.store == nil {
		return newError("put", "", err)
	}
	return w.store.wrap("put", err)
}

// The methods below need the mutex.

func (w *WriteBehind) usable() error {
	switch {
	case w.store == nil:
		return errors.New("WriteBehind was not returned by a Store")
	case w.err != nil:
		return w.err
	}
	return w.ctx.Err()
}

// cost is at most the budget, so that a larger tensor can go through alone.
func (w *WriteBehind) cost(size int64) int64 { return min(max(size, minCharge), w.pool.budget) }

func (w *WriteBehind) charge(size int64) error {
	for w.used+w.cost(size) > w.pool.budget {
		w.changed.Wait()
		if err := w.usable(); err != nil {
			return err
		}
	}
	w.used += w.cost(size)
	return nil
}

func (w *WriteBehind) refund(size int64) {
	w.used -= w.cost(size)
	w.changed.Broadcast()
}
