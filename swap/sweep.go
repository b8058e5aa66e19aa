package swap

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"sync"
	"sync/atomic"

	"github.com/nvmeaio/nvmeaio/pinmem"
)

// A Group names tensors that a sweep walks side by side, such as the weights
// of a layer with their optimizer state and gradients. They must have the same
// number of elements; their dtypes and shapes may differ. A sweep only reads
// its groups, and keeps none after it returns.
type Group struct {
	Update []string // read, changed by the function and written back
	Read   []string // only read
}

// A Tile is the same range of elements of each tensor of a group. Its memory
// is pinned and page-aligned, and belongs to the sweep's function only until
// that returns. Calls that run at once never share memory.
type Tile struct {
	Group  int   // the index of the group
	Offset int64 // of the first element
	Len    int   // in elements

	// Update and Read hold the bytes, in the order of the group's names.
	// pinmem.View gives them a type.
	Update, Read [][]byte
}

// SweepOptions are the settings of a sweep. The zero SweepOptions work.
type SweepOptions struct {
	// Budget caps the pinned memory, in bytes. The default is 256 MiB. The
	// smallest tile takes 64 KiB for the narrowest dtype of a group and as many
	// elements of the others, and three tiles are needed for overlap.
	Budget int64

	// Workers is how many calls of the function may run at once, up to 1024.
	// By default there is one, on the caller's goroutine, in order.
	Workers int
}

const maxWorkers = 1024

// Sweep calls update for every tile of every group, and stores what it leaves
// in the tile's Update memory. Later tiles are read and earlier ones written
// while it runs, so tensors of any size and number take only the budget.
// Where tiles begin and end depends on the options.
//
// Until Sweep returns, other calls cannot use the tensors that it updates, and
// Commit, Rollback, Check, Compact and a second sweep that updates are refused.
// A sweep that only reads has no such effect. Values that the last commit holds
// stay in the file beside the new ones; the space of others is reused at once.
//
// If the sweep fails, panics or is cancelled once it has begun, those tensors
// are half updated. Reading them, and Commit, then fail with
// ErrIncompleteSweep until Rollback. A panic in update is passed on.
func (s *Store) Sweep(ctx context.Context, groups []Group, opts SweepOptions, update func(Tile) error) (err error) {
	defer func() { err = s.wrap("sweep", err) }()
	budget, err := checkBudget(opts.Budget)
	switch {
	case err != nil:
		return err
	case update == nil:
		return errors.New("nil function")
	case opts.Workers < 0 || opts.Workers > maxWorkers:
		return fmt.Errorf("%d workers; want 1 to %d, or 0 for one", opts.Workers, maxWorkers)
	}
	workers := max(opts.Workers, 1)
	plan, err := s.beginSweep(ctx, groups, budget, workers)
	if err != nil {
		return err
	}
	w := &sweep{store: s, plan: plan, update: update, pool: s.pools.sweep.take(budget, plan.bufferSize)}
	w.ctx, w.cancel = context.WithCancelCause(ctx)
	w.buffers = make(chan struct{}, plan.buffers)
	w.tiles = make(chan tile, workers)

	complete := false
	defer func() {
		s.pools.sweep.give(w.pool)
		s.endSweep(plan, complete)
	}()
	err = w.run(workers)
	complete = err == nil
	return err
}

// A sweep is a ring of buffers, each of which is read, updated and written in turn.
type sweep struct {
	store  *Store
	plan   *sweepPlan
	update func(Tile) error
	ctx    context.Context
	cancel context.CancelCauseFunc

	pool    budgetPool
	buffers chan struct{} // one token for each buffer in use
	tiles   chan tile
	running sync.WaitGroup

	mu       sync.Mutex
	err      error
	panicked *workerPanic
}

// A load is the tiles that share one buffer: a part of a large group, or many small ones.
type load struct {
	buffer *pinmem.Buffer
	tiles  []tile
	read   chan struct{} // closed when the reads have ended
	left   atomic.Int64  // tiles that are not through the function yet
}

type tile struct {
	load        *load
	group       int
	offset, len int64    // in elements
	mem         [][]byte // for each member, with capacity for its padding
}

// A workerPanic is a panic of another goroutine, with the stack that it had there.
type workerPanic struct {
	value any
	stack []byte
}

func (p *workerPanic) Error() string {
	return fmt.Sprintf("%v\n\nin a sweep's worker:\n%s", p.value, p.stack)
}

func (p *workerPanic) Unwrap() error {
	err, _ := p.value.(error)
	return err
}

var errUnwound = errors.New("the function panicked or ended its goroutine")

func (w *sweep) fail(err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if err != nil && w.err == nil {
		w.err = err
		w.cancel(err)
	}
}

func (w *sweep) run(workers int) error {
	w.running.Go(w.feed)
	for range workers - 1 {
		w.running.Go(func() {
			defer func() {
				if v := recover(); v != nil {
					w.mu.Lock()
					defer w.mu.Unlock()
					w.panicked = &workerPanic{v, debug.Stack()}
				}
			}()
			w.work()
		})
	}
	func() {
		defer func() { // also under a panic, nothing may outlive the sweep
			for t := range w.tiles {
				w.process(t)
			}
			w.running.Wait()
			w.cancel(nil)
		}()
		w.work()
	}()
	if w.panicked != nil {
		panic(w.panicked)
	}
	return w.err
}

// feed starts the reads of each load as soon as there is a buffer for it.
func (w *sweep) feed() {
	// A goroutine of its own hands the tiles on, so that reading is held up
	// only by the lack of a buffer.
	loads := make(chan *load, w.plan.buffers)
	defer close(loads)
	w.running.Go(func() {
		defer close(w.tiles)
		for l := range loads {
			<-l.read
			for _, t := range l.tiles {
				w.tiles <- t
			}
		}
	})
	for tiles := range w.plan.loads() {
		if err := acquire(w.ctx, w.buffers); err != nil {
			w.fail(err)
			return
		}
		buffer, err := w.pool.alloc(w.plan.bufferSize, false)
		if err != nil {
			w.fail(err)
			return
		}
		l := &load{buffer: buffer, tiles: tiles, read: make(chan struct{})}
		w.startReading(l)
		loads <- l
	}
}

func (w *sweep) startReading(l *load) {
	f, free := w.store.newFlow(w.ctx, false), l.buffer.Bytes()
	l.left.Store(int64(len(l.tiles)))
	for i := range l.tiles {
		t := &l.tiles[i]
		members := w.plan.groups[t.group].members
		t.load, t.mem = l, make([][]byte, len(members))
		for j, m := range members {
			n := m.bytes(t.len)
			t.mem[j], free = free[:n], free[w.store.padded(n):]
			f.addMemory(m.old, m.bytes(t.offset), t.mem[j], true)
		}
	}
	f.launch(false)
	w.running.Go(func() {
		defer close(l.read)
		w.fail(f.finish())
	})
}

func (w *sweep) work() {
	for t := range w.tiles {
		w.process(t)
	}
}

// process runs the function on t, unless the sweep has failed, and passes the
// load on after its last tile.
func (w *sweep) process(t tile) {
	err := errUnwound
	defer func() {
		if w.fail(err); t.load.left.Add(-1) == 0 {
			w.running.Go(func() { w.writeBack(t.load) })
		}
	}()
	if w.ctx.Err() != nil {
		err = w.ctx.Err()
		return
	}
	mem := make([][]byte, len(t.mem))
	for i, p := range t.mem {
		mem[i] = p[:len(p):len(p)]
	}
	n := w.plan.groups[t.group].updated
	err = w.update(Tile{Group: t.group, Offset: t.offset, Len: int(t.len), Update: mem[:n:n], Read: mem[n:]})
}

func (w *sweep) writeBack(l *load) {
	if w.plan.updates {
		w.fail(w.write(l))
	}
	w.fail(l.buffer.Free())
	<-w.buffers
}

func (w *sweep) write(l *load) error {
	f := w.store.newFlow(w.ctx, true)
	return f.run(func() {
		if f.err == nil {
			f.fail(w.store.placeTiles(w.plan, l.tiles))
		}
		for _, t := range l.tiles {
			g := w.plan.groups[t.group]
			for j, m := range g.members[:g.updated] {
				f.addMemory(m.next, m.bytes(t.offset), t.mem[j], true)
			}
		}
	})
}
