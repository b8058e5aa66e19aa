package swap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"sync/atomic"

	"github.com/nvmeaio/nvmeaio/pinmem"
)

// A Loan is a tensor in pinned memory of a Prefetch loop.
//
// The loop's body owns Data until its turn ends or, after Keep, until Release.
// Changing Data does not change the store. The methods are safe for concurrent
// use.
type Loan struct {
	Info
	Data []byte

	owner  *prefetcher
	entry  *entry
	buffer *pinmem.Buffer
	size   int64
	kept   atomic.Bool

	read chan struct{} // closed when err is set
	err  error
}

// Keep makes Data outlive its turn, and even the loop and the store, until
// Release. Meanwhile it counts against the loop's budget.
func (l *Loan) Keep() { l.kept.Store(true) }

// Release gives the memory back. A second Release fails with pinmem.ErrFreed,
// and one while an op uses Data with pinmem.ErrInUse.
func (l *Loan) Release() error {
	if err := l.buffer.Free(); err != nil {
		return fmt.Errorf("swap: release of tensor %.200q: %w", l.Name, err)
	}
	l.owner.lent.Add(-l.size)
	return nil
}

// Prefetch yields the named tensors in order, each checked, while it reads
// later ones into at most budget bytes of pinned memory (256 MiB for 0). A name
// may come more than once. For a backward pass, give the names in reverse.
// The list must not change during the loop.
//
// Each tensor is the value that Get would return at its turn, so the loop may
// change the store. After an error the loop ends. A tensor that does not fit in
// the budget beside the kept ones fails with ErrBudget. However the loop is
// left, all memory but that of kept Loans is given back.
func (s *Store) Prefetch(ctx context.Context, names []string, budget int64) iter.Seq2[*Loan, error] {
	return func(yield func(*Loan, error) bool) {
		budget, err := checkBudget(budget)
		if err == nil {
			p := &prefetcher{store: s, pool: s.pools.prefetch.take(budget, 0), last: make(chan struct{})}
			close(p.last)
			p.ctx, p.cancel = context.WithCancel(ctx)
			defer p.close()
			err = p.run(names, yield)
		}
		if err != nil {
			yield(nil, s.wrap("prefetch", err))
		}
	}
}

type prefetcher struct {
	store  *Store
	ctx    context.Context
	cancel context.CancelFunc
	pool   budgetPool
	last   chan struct{} // closed when the latest batch is read, and so all of them

	queue []*Loan      // read ahead, in order
	ahead int64        // the bytes of queue
	lent  atomic.Int64 // those of all unreleased loans
}

// run returns nil also if the loop was left.
func (p *prefetcher) run(names []string, yield func(*Loan, error) bool) error {
	for ; len(names) > 0; names = names[1:] {
		l, err := p.next(names)
		if err != nil {
			return err
		}
		if more, err := lend(l, yield); !more {
			return nil
		} else if err != nil {
			return err
		}
	}
	return nil
}

func lend(l *Loan, yield func(*Loan, error) bool) (more bool, err error) {
	defer func() {
		if l.kept.Load() {
			return
		}
		if err = l.Release(); errors.Is(err, pinmem.ErrFreed) {
			err = nil // the body has done it
		}
	}()
	return yield(l, nil), nil
}

// next returns the loan for names[0].
func (p *prefetcher) next(names []string) (*Loan, error) {
	if len(p.queue) > 0 && !p.store.isCurrent(p.queue[0].entry) {
		p.refresh()
	}
	// An error counts only at its own turn: until then the loop can still mend it.
	if err := p.fill(names[len(p.queue):]); len(p.queue) == 0 {
		return nil, err
	}
	l := p.queue[0]
	<-l.read
	if err := cmp.Or(p.ctx.Err(), l.err); err != nil {
		return nil, err
	}
	p.queue[0], p.queue, p.ahead = nil, p.queue[1:], p.ahead-l.size
	return l, nil
}

// refresh deals with a change to the first tensor of the queue. It reads that
// one again, or empties the queue if more has changed or the room is needed.
func (p *prefetcher) refresh() {
	stale, rest := p.queue[0], p.queue[1:]
	if len(rest) == 0 || !p.store.isCurrent(rest[0].entry) {
		p.discard()
		return
	}
	<-stale.read
	_ = stale.Release() // never yielded, so nothing else uses it
	p.queue, p.ahead = nil, p.ahead-stale.size
	_, err := p.startBatch([]string{stale.Name}, 0)
	if p.queue = append(p.queue, rest...); err != nil {
		p.discard()
	}
}

func (s *Store) isCurrent(e *entry) bool {
	s.lockAfterPut(e.Name)
	defer s.mu.Unlock()
	return s.tensors[e.Name] == e && e.unusable == nil
}

// fill reads ahead as far as the budget allows, a batch at a time, so that
// small tensors share requests and wake-ups.
func (p *prefetcher) fill(names []string) error {
	budget := p.pool.budget
	batch := min(budget/4, waveSize)
	for len(names) > 0 && (len(p.queue) < 2 || p.ahead < maxReadAhead && p.lent.Load()+batch <= budget) {
		n, err := p.startBatch(names, batch)
		if err != nil {
			return err
		}
		names = names[n:]
	}
	return nil
}

// startBatch starts to read about size bytes, and returns the number of names
// that these cover.
func (p *prefetcher) startBatch(names []string, size int64) (n int, err error) {
	f, read := p.store.newFlow(p.ctx, false), make(chan struct{})
	var loans []*Loan
	var held []*snapshot
	var total int64
	for n = 0; n < len(names) && (n == 0 || total < size); n++ {
		var v *snapshot
		if v, err = p.store.snapshot(p.ctx, names[n:n+1]); err != nil {
			break
		}
		held = append(held, v)
		var l *Loan
		if l, err = p.newLoan(v.entries[0], read); err != nil {
			break
		}
		loans, total = append(loans, l), total+max(l.size, p.store.space.unit)
	}
	f.damaged = func(e *entry, err error) {
		for _, l := range loans {
			if l.entry == e {
				l.err = tensorError{e.Name, err}
			}
		}
	}
	queue := func() {
		for _, l := range loans {
			f.addMemory(l.entry, 0, l.buffer.Bytes()[:l.entry.Size], true)
		}
		f.launch(false)
	}
	// Queued here, batches reach the disk in order. But a flow takes only so much
	// without waiting, and the loop must not wait for a tensor before its turn.
	huge := total >= maxWaves*waveSize
	if !huge {
		queue()
	}
	previous := p.last
	p.last = read
	go func() {
		defer close(read)
		if huge {
			queue()
		}
		// One at a time: batches end in bursts, and all their checksums at once
		// would keep the loop from the CPU while the disk runs dry.
		<-previous
		if err := f.finish(); err != nil {
			for _, l := range loans {
				l.err = err
			}
		}
		for _, v := range held {
			v.release()
		}
	}()
	return n, err
}

func (p *prefetcher) newLoan(e *entry, read chan struct{}) (*Loan, error) {
	l := &Loan{owner: p, entry: e, size: p.store.padded(e.Size), read: read}
	if lent := p.lent.Load(); lent+l.size > p.pool.budget {
		return nil, tensorError{e.Name, fmt.Errorf("%w: it takes %d bytes, and kept tensors leave %d of %d", ErrBudget, l.size, p.pool.budget-lent, p.pool.budget)}
	}
	var err error
	if l.buffer, err = p.pool.alloc(l.size, len(p.queue) > 0); l.buffer == nil {
		return nil, tensorError{e.Name, cmp.Or(err, ErrBudget)}
	}
	l.Info, l.Data = e.info(), l.buffer.Bytes()[:e.Size:e.Size]
	p.lent.Add(l.size)
	p.queue, p.ahead = append(p.queue, l), p.ahead+l.size
	return l, nil
}

// discard drops what was read ahead.
func (p *prefetcher) discard() {
	<-p.last
	for _, l := range p.queue {
		_ = l.Release() // never yielded, so nothing else uses it
	}
	p.queue, p.ahead = nil, 0
}

func (p *prefetcher) close() {
	p.cancel()
	p.discard()
	if p.lent.Load() == 0 {
		p.store.pools.prefetch.give(p.pool)
	} else {
		_ = p.pool.Close() // kept loans stay valid, and unmap when released
	}
}
