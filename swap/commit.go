package swap

import (
	"context"
	"errors"
	"maps"

	"github.com/nvmeaio/nvmeaio/internal/extent"
	"github.com/nvmeaio/nvmeaio/internal/storefile"
)

// ErrIncompleteSweep is returned by Commit after a sweep that failed, panicked
// or was cancelled, and by reads of a tensor that it left half updated.
var ErrIncompleteSweep = errors.New("a sweep stopped halfway; call Rollback to return to the last commit")

var errSweeping = errors.New("a sweep is running")

// A commit is a state that is, or is about to be, the one on disk. It holds a
// reference to each of its entries.
type commit struct {
	entries   []*entry
	metadata  map[string]string
	changes   uint64 // the store's count when this was its state
	indexSize int64
	areas     []*area
}

// Commit makes the current tensors and metadata the state that the next Open
// finds, all of it or none, and returns once that is durable. It copies no
// tensor data, and other calls go on meanwhile.
//
// It first waits for earlier asynchronous puts. If one of them failed and
// nobody has seen that through Wait, Commit reports it and commits nothing.
// It is refused during a sweep that updates, and after one that failed.
//
// If the disk fails while the commit is being made durable, the store refuses
// all writes until it is reopened, and then has the old commit or the new one.
func (s *Store) Commit(ctx context.Context) (err error) {
	defer func() { err = s.wrap("commit", err) }()
	if err := s.begin(s.writable); err != nil {
		return err
	}
	defer s.end()
	if err := s.awaitPuts(ctx); err != nil {
		return err
	}
	if err := acquire(ctx, s.committing); err != nil {
		return err
	}
	defer func() { <-s.committing }()

	s.mu.Lock()
	next, err := s.capture()
	s.mu.Unlock()
	if next == nil {
		return err
	}
	err = s.persist(ctx, next)

	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil {
		s.committed, *next = *next, s.committed
	}
	for _, e := range next.entries {
		s.unref(e)
	}
	return err
}

// capture returns the state to commit, or nil if there is none.
func (s *Store) capture() (*commit, error) {
	switch {
	case s.sweeping:
		return nil, errSweeping
	case s.incomplete:
		return nil, ErrIncompleteSweep
	}
	if err := errors.Join(s.intact(), s.reportFailedPuts()); err != nil || s.changes == s.committed.changes {
		return nil, err
	}
	c := &commit{entries: make([]*entry, 0, len(s.tensors)), metadata: maps.Clone(s.metadata), changes: s.changes, indexSize: s.sizes.index}
	for _, e := range s.current {
		if !e.scratch {
			e.refs++
			c.entries = append(c.entries, e)
		}
	}
	return c, nil
}

// recommit writes the last commit again, with the places that its chunks have now.
func (s *Store) recommit(ctx context.Context) error {
	c := s.committed
	if err := s.persist(ctx, &c); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.committed.areas = c.areas
	return nil
}

// persist makes c the commit on disk. It needs s.committing, but not s.mu.
//
// Each sync is a step that a crash can fall between: the data and the index
// are durable before a superblock points to them, and one superblock is whole
// while the other is written.
func (s *Store) persist(ctx context.Context, c *commit) (err error) {
	root := s.root
	if !s.temporary {
		s.mu.Lock()
		c.areas, err = s.claimAreas(c.indexSize)
		s.mu.Unlock()
		if err != nil {
			return err
		}
		if root, err = s.writeIndex(ctx, c); err == nil {
			err = s.breakOn(s.switchTo(root))
		}
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	idle := c.areas
	if err == nil {
		s.root, idle = root, s.committed.areas
		s.space.kept = s.space.size
		for _, r := range s.vacated {
			s.space.release(r)
		}
		s.vacated = nil
	}
	for _, a := range idle {
		a.busy = false
	}
	return err
}

func (s *Store) writeIndex(ctx context.Context, c *commit) (storefile.Superblock, error) {
	root := storefile.Superblock{ID: s.root.ID, Generation: s.root.Generation + 1}
	if root.Generation > storefile.MaxGeneration {
		return root, errors.New("the store has had its last possible commit")
	}
	index := storefile.Index{Metadata: c.metadata, Tensors: make([]*storefile.Tensor, len(c.entries))}
	for i, e := range c.entries {
		index.Tensors[i] = &e.Tensor
	}
	padded := make([]byte, extent.RoundUp(c.indexSize, s.space.unit))
	p := index.Append(padded[:0], root)
	if int64(len(p)) != c.indexSize {
		panic("swap: the index is not of the size that was reserved")
	}
	root.IndexSize, root.IndexSum = c.indexSize, storefile.Checksum(p)
	root.IndexAt = [2]int64{c.areas[0].off, c.areas[1].off}

	if err := s.intact(); err != nil {
		return root, err
	}
	var errs []error
	for _, w := range s.disk.submit(ctx, true, []transfer{{padded, root.IndexAt[0]}, {padded, root.IndexAt[1]}}) {
		n, err := w.Wait()
		s.bytesWritten.Add(int64(n))
		errs = append(errs, err)
	}
	return root, markFull(errors.Join(errs...))
}

func (s *Store) switchTo(root storefile.Superblock) error {
	if err := s.disk.Sync(); err != nil {
		return err
	}
	if err := s.writeSuperblock(0, root); err != nil {
		return err
	}
	return s.writeSuperblock(1, root)
}

// writeSuperblock returns once superblock i is durable.
func (s *Store) writeSuperblock(i int, root storefile.Superblock) error {
	if err := s.sendSuperblock(i, root); err != nil {
		return err
	}
	return s.disk.Sync()
}

func (s *Store) sendSuperblock(i int, root storefile.Superblock) error {
	p := make([]byte, s.space.unit)
	root.Encode(p)
	n, err := s.disk.WriteAt(p, int64(i)*storefile.SuperblockSpacing)
	s.bytesWritten.Add(int64(n))
	return err
}

// Rollback returns the store to its last commit, as reopening would: it drops
// all later changes and all scratch tensors. It first waits for asynchronous
// puts, and forgets their failures. It is refused during a sweep that updates.
func (s *Store) Rollback() (err error) {
	defer func() { err = s.wrap("roll back", err) }()
	if err := s.begin(s.writable); err != nil {
		return err
	}
	defer s.end()
	if err := s.awaitPuts(context.Background()); err != nil {
		return err
	}
	if err := acquire(context.Background(), s.committing); err != nil {
		return err
	}
	defer func() { <-s.committing }()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.sweeping {
		return errSweeping
	}
	_ = s.reportFailedPuts() // they would have been dropped anyway
	s.restore()
	return nil
}

// restore makes the last commit the current state.
func (s *Store) restore() {
	for _, e := range s.current {
		s.unref(e)
	}
	s.current = make([]*entry, 0, len(s.committed.entries))
	s.tensors, s.metadata = make(map[string]*entry, len(s.committed.entries)), make(map[string]string)
	s.sizes, s.incomplete, s.metadataCopy = sizes{index: storefile.EmptyIndexSize}, false, nil
	for _, e := range s.committed.entries {
		e.unusable = nil
		s.set(e.Name, e)
	}
	s.setMetadata(s.committed.metadata)
	s.committed.changes = s.changes
}
