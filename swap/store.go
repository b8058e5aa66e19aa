package swap

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"sync"

	"github.com/nvmeaio/nvmeaio/internal/tensor"
	"github.com/nvmeaio/nvmeaio/swap/internal/catalog"
	"github.com/nvmeaio/nvmeaio/swap/internal/transfer"
)

// A Store is a set of named tensors in one file or in one on each of several
// drives, or a read-only view of one of its commits. It comes from Open,
// OpenStriped, OpenSnapshot or Snapshot.
//
// It is safe for concurrent use: a Get beside a Put of the same name sees the
// old value or the new one, whole. It keeps none of the caller's memory after
// a call has returned or, for an asynchronous call, its Pending has ended.
type Store struct {
	file      *file
	catalog   *catalog.Catalog
	transfers *transfer.Scheduler
	times     transfer.Times
	isView    bool

	calls callGate
	async asyncCalls
}

// scratchLimit bounds the memory for copies that the stores of one engine share.
const scratchLimit = 64 << 20

// newStore becomes a user of f.
func newStore(f *file, c *catalog.Catalog, isView bool) *Store {
	f.users.Add(1)
	s := &Store{file: f, catalog: c, isView: isView}
	s.transfers = transfer.New(f.Volume, f.engines.first, scratchLimit, &s.times)
	s.calls.open = true
	s.async.init(&s.times)
	return s
}

// A callGate counts the running calls, which Close waits for.
type callGate struct {
	mu      sync.Mutex
	open    bool
	running sync.WaitGroup
}

func (g *callGate) enter() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.open {
		g.running.Add(1)
	}
	return g.open
}

// close returns once no call runs, and reports whether the gate was open.
func (g *callGate) close() (wasOpen bool) {
	g.mu.Lock()
	wasOpen, g.open = g.open, false
	g.mu.Unlock()
	g.running.Wait()
	return wasOpen
}

var (
	errZeroStore  = fmt.Errorf("the Store was not returned by Open: %w", fs.ErrClosed)
	errNilContext = fmt.Errorf("nil context: %w", fs.ErrInvalid)
)

// An access is what a call does to a store.
type access bool

const (
	reading access = false
	writing access = true
)

// begin starts a call. Unless it fails, end must follow.
func (s *Store) begin(ctx context.Context, a access) error {
	switch {
	case s.file == nil:
		return errZeroStore
	case ctx == nil:
		return errNilContext
	case !s.calls.enter():
		return fs.ErrClosed
	case a == reading:
		return nil
	}
	err := s.file.Broken()
	if s.isView || s.file.ReadOnly() {
		err = ErrReadOnly
	}
	if err != nil {
		s.end()
	}
	return err
}

func (s *Store) end() { s.calls.running.Done() }

// call runs do between begin and end, and describes its failure as one of op.
func (s *Store) call(ctx context.Context, op string, a access, do func() error) error {
	if err := s.begin(ctx, a); err != nil {
		return s.wrap(op, err)
	}
	defer s.end()
	return s.wrap(op, do())
}

// callAfterPuts is call for a short call that comes after the asynchronous puts of names.
func (s *Store) callAfterPuts(op string, a access, do func() error, names ...string) error {
	ctx := context.Background()
	return s.call(ctx, op, a, func() error {
		_ = s.async.awaitPutsOf(ctx, names) // only a context could fail it
		return do()
	})
}

// Stat describes a tensor. Like Get, it first waits for earlier asynchronous
// puts of that name.
func (s *Store) Stat(name string) (info Info, _ error) {
	err := s.callAfterPuts("stat", reading, func() error {
		e, err := s.catalog.Working.Stat(name)
		if err == nil {
			info = infoOfEntry(e)
		}
		return err
	}, name)
	return info, err
}

// Names yields, in sorted order, the names that the store has when the loop
// starts. The loop may change the store.
func (s *Store) Names() iter.Seq[string] {
	if s.file == nil {
		return func(func(string) bool) {}
	}
	return s.catalog.Working.Names()
}

// Delete removes a tensor. Its space is reused once no commit, snapshot or read
// refers to it. A missing name matches fs.ErrNotExist.
func (s *Store) Delete(name string) error {
	return s.callAfterPuts("delete", writing, func() error { return s.catalog.Working.Delete(name) }, name)
}

// Rename gives the tensor from the name to, and replaces any tensor of that
// name, at one instant. It copies no data. A missing from matches fs.ErrNotExist.
// A scratch tensor stays one, so then no commit keeps a tensor under the new name.
func (s *Store) Rename(from, to string) error {
	return s.callAfterPuts("rename", writing, func() error {
		if err := tensor.CheckName(to); err != nil {
			return tensor.Failed(from, fmt.Errorf("the new %w", err))
		}
		return s.catalog.Working.Rename(from, to)
	}, from, to)
}

// Close waits for running calls and closes the store. It never commits: if that
// drops changes, it still closes the store and returns ErrUncommitted. It also
// reports asynchronous puts that failed unreported. What the file grew by since
// the last commit or Open goes back to the filesystem. Later calls return nil.
//
// Views of the store stay usable, and keep its file open until their own Close.
//
// A function that the store calls, such as a Reader's or a sweep's, must not
// call Close.
func (s *Store) Close() error {
	if !s.calls.close() {
		return nil
	}
	err := s.async.reportFailedPuts()
	if s.Stats().Uncommitted {
		err = errors.Join(ErrUncommitted, err)
	}
	s.transfers.Close()
	return s.wrap("close", errors.Join(err, s.catalog.Close(), s.file.release()))
}
