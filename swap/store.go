package swap

import (
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/internal/storefile"
	"github.com/nvmeaio/nvmeaio/pinmem"
)

// A Store is a set of named tensors in one file.
//
// It is safe for concurrent use: a Get beside a Put of the same name sees the
// old value or the new one, whole. It keeps none of the caller's memory after
// a call has returned or, for an asynchronous call, its Pending has ended.
type Store struct {
	path                string
	disk                disk
	engine              *aio.Engine
	ownsEngine          bool
	readOnly, temporary bool
	scratch             *pinmem.Pool
	pools               pools
	asyncSlots          chan struct{}

	bytesRead, bytesWritten atomic.Int64
	broken                  atomic.Pointer[error] // why nothing may be written any more

	// committing is a lock that a context can give up on. It is held, before mu, by
	// whatever reads or replaces the commit on disk.
	committing chan struct{}
	root       storefile.Superblock // written under both committing and mu

	mu           sync.Mutex
	open         bool
	calls        int       // unfinished calls, which Close waits for
	idle         sync.Cond // signalled when calls drops to zero
	tensors      map[string]*entry
	current      []*entry // the same, roughly by age: at a million, a walk in the map's order misses every cache
	metadata     map[string]string
	metadataCopy map[string]string // for snapshots; nil after a change
	sizes        sizes
	changes      uint64 // counts the changes that a commit would keep
	committed    commit
	space        space
	areas        []*area
	vacated      []span // moved away from, but still in the index on disk

	puts       map[*Pending]struct{} // asynchronous puts that are running, or have failed unreported
	latestPut  map[string]*Pending   // the last running one of each name
	sweeping   bool
	incomplete bool // a sweep has failed since the last Rollback
}

// sizes are sums over the current tensors and metadata.
type sizes struct{ tensors, index, metadata int64 }

// usable and writable need the store's mutex.
func (s *Store) usable() error {
	if !s.open {
		return fs.ErrClosed
	}
	return nil
}

func (s *Store) writable() error {
	switch {
	case !s.open:
		return fs.ErrClosed
	case s.readOnly:
		return ErrReadOnly
	}
	return s.intact()
}

func (s *Store) intact() error {
	if err := s.broken.Load(); err != nil {
		return *err
	}
	return nil
}

// begin counts a call that Close has to wait for, if allowed has no objection.
func (s *Store) begin(allowed func() error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := allowed(); err != nil {
		return err
	}
	s.calls++
	return nil
}

func (s *Store) end() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.calls--; s.calls == 0 {
		s.idle.Broadcast()
	}
}

// Stat describes a tensor. Like Get, it first waits for earlier asynchronous
// puts of that name.
func (s *Store) Stat(name string) (Info, error) {
	s.lockAfterPut(name)
	defer s.mu.Unlock()
	if err := s.usable(); err != nil {
		return Info{}, s.wrap("stat", err)
	}
	e := s.tensors[name]
	if e == nil {
		return Info{}, s.wrap("stat", tensorError{name, errNoTensor})
	}
	return e.info(), nil
}

// Names yields, in sorted order, the names that the store has when the loop
// starts. The loop may change the store.
func (s *Store) Names() iter.Seq[string] {
	return func(yield func(string) bool) {
		s.mu.Lock()
		names := slices.AppendSeq(make([]string, 0, len(s.tensors)), maps.Keys(s.tensors))
		s.mu.Unlock()
		slices.Sort(names)
		slices.Values(names)(yield)
	}
}

// Delete removes a tensor. Its space is reused once no commit and no read
// refers to it. A missing name matches fs.ErrNotExist.
func (s *Store) Delete(name string) error {
	s.lockAfterPut(name)
	defer s.mu.Unlock()
	if err := s.writable(); err != nil {
		return s.wrap("delete", err)
	}
	if s.tensors[name] == nil {
		return s.wrap("delete", tensorError{name, errNoTensor})
	}
	if err := s.replaceable(name); err != nil {
		return s.wrap("delete", err)
	}
	s.set(name, nil)
	return nil
}

func (s *Store) uncommitted() bool { return !s.temporary && s.changes != s.committed.changes }

// Close waits for running calls and closes the file. It never commits: if that
// drops changes, it still closes the store and returns ErrUncommitted. It also
// reports asynchronous puts that failed unreported. What the file grew by since
// the last commit or Open goes back to the filesystem. Later calls return nil.
//
// A function that the store calls, such as a Reader's or a sweep's, must not
// call Close.
func (s *Store) Close() error {
	s.mu.Lock()
	wasOpen := s.open
	s.open = false
	for s.calls > 0 {
		s.idle.Wait()
	}
	if !wasOpen {
		s.mu.Unlock()
		return nil
	}
	err := s.reportFailedPuts()
	if s.uncommitted() {
		err = errors.Join(ErrUncommitted, err)
	}
	// After a failed commit, the disk may hold the one that needs the room.
	if !s.readOnly && !s.temporary && s.intact() == nil {
		err = errors.Join(err, s.space.abandon())
	}
	s.tensors, s.current, s.metadata, s.committed.entries = nil, nil, nil, nil
	s.mu.Unlock()

	s.pools.close()
	err = errors.Join(err, s.disk.Close(), s.scratch.Close())
	if s.ownsEngine {
		err = errors.Join(err, s.engine.Close())
	}
	return s.wrap("close", err)
}

// breakOn stops all writing after a failure that leaves the state of the disk
// unknown. Only Open can find out again which commit is there.
func (s *Store) breakOn(err error) error {
	if err != nil {
		why := fmt.Errorf("store takes no more writes until it is reopened, after: %w", err)
		s.broken.CompareAndSwap(nil, &why)
	}
	return err
}
