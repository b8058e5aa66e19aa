package swap

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"

	"github.com/nvmeaio/nvmeaio/internal/extent"
	"github.com/nvmeaio/nvmeaio/internal/storefile"
	"github.com/nvmeaio/nvmeaio/pinmem"
)

// openDisk finds the last commit on d. If it fails, d is still the caller's.
func openDisk(d disk, path string, opts Options) (*Store, error) {
	size, err := d.Size()
	if err != nil {
		return nil, err
	}
	s := &Store{
		path: path, disk: d, readOnly: opts.ReadOnly, temporary: opts.Temporary, open: true,
		scratch:    pinmem.NewPool(scratchLimit),
		committing: make(chan struct{}, 1),
		asyncSlots: make(chan struct{}, maxAsync),
		puts:       make(map[*Pending]struct{}),
		latestPut:  make(map[string]*Pending),
		space: space{
			disk: d, size: size, unit: int64(d.Mode().Alignment),
			limit: min(cmp.Or(opts.MaxSize, storefile.MaxOffset), storefile.MaxOffset),
		},
	}
	s.idle.L = &s.mu
	if s.temporary {
		return s, s.load(storefile.Index{})
	}
	if size == 0 {
		if opts.ReadOnly || opts.MustExist {
			return nil, fmt.Errorf("%w: the file is empty", ErrNotStore)
		}
		if err := s.create(); err != nil {
			return nil, err
		}
	}

	roots, rootErrs := s.readSuperblocks()
	if s.root, err = newestRoot(roots, rootErrs); err != nil {
		return nil, err
	}
	index, copyErr, err := s.readIndex()
	if err == nil {
		err = s.load(index)
	}
	if err == nil && !s.readOnly {
		err = s.repair(roots, copyErr != nil)
	}
	if err != nil {
		return nil, err
	}
	s.space.kept = s.space.size
	return s, nil
}

// create writes the one sector that makes an empty file a store. The rest, its
// sync included, is a repair like any other.
func (s *Store) create() error {
	_, _ = rand.Read(s.root.ID[:]) // never fails
	if err := s.sendSuperblock(0, s.root); err != nil {
		// What the write left would be refused as a foreign file from now on.
		return errors.Join(err, s.disk.Truncate(0))
	}
	return nil
}

// meteredDisk counts the store's own reads.
type meteredDisk struct{ *Store }

func (m meteredDisk) ReadAt(p []byte, off int64) (int, error) {
	n, err := m.disk.ReadAt(p, off)
	m.bytesRead.Add(int64(n))
	return n, err
}

func (s *Store) readSuperblocks() (roots [2]storefile.Superblock, errs [2]error) {
	p := make([]byte, storefile.Unit)
	for i := range roots {
		n, err := meteredDisk{s}.ReadAt(p, int64(i)*storefile.SuperblockSpacing)
		if err == nil || errors.Is(err, io.EOF) {
			roots[i], err = storefile.DecodeSuperblock(p[:n])
		}
		errs[i] = err
	}
	return roots, errs
}

func newestRoot(roots [2]storefile.Superblock, errs [2]error) (storefile.Superblock, error) {
	a, b := roots[0], roots[1]
	for _, err := range errs {
		// The other may be valid and older, but no longer describes the file.
		if errors.Is(err, ErrNewerFormat) {
			return a, err
		}
	}
	switch {
	case errs[0] == nil && errs[1] == nil && a.ID != b.ID:
		return a, fmt.Errorf("%w: its superblocks are those of two different stores", ErrCorrupt)
	case errs[0] == nil && (errs[1] != nil || a.Generation >= b.Generation):
		return a, nil
	case errs[1] == nil:
		return b, nil
	case errors.Is(errs[0], ErrNotStore):
		return a, errs[1]
	}
	return a, errs[0]
}

// readIndex returns the index of s.root, and what is wrong with its other copy.
func (s *Store) readIndex() (index storefile.Index, copyErr, err error) {
	if s.root.Generation == 0 {
		return index, nil, nil
	}
	first, second := s.root.IndexAt[0], s.root.IndexAt[1]
	if index, copyErr = storefile.ReadIndex(meteredDisk{s}, first, s.root); copyErr != nil {
		index, err = storefile.ReadIndex(meteredDisk{s}, second, s.root)
	} else if !s.readOnly {
		copyErr = storefile.VerifyIndex(meteredDisk{s}, second, s.root)
	}
	return index, copyErr, err
}

// load makes index the current and the committed state.
func (s *Store) load(index storefile.Index) error {
	entries := make([]*entry, len(index.Tensors))
	for i, t := range index.Tensors {
		entries[i], index.Tensors[i] = &entry{Tensor: *t, refs: 1}, nil
	}
	s.committed = commit{entries: entries, metadata: index.Metadata}
	s.restore()
	if len(s.tensors) != len(entries) {
		return fmt.Errorf("%w: its index repeats a name", ErrCorrupt)
	}
	s.committed.indexSize = s.sizes.index
	if s.root.Generation > 0 {
		for _, off := range s.root.IndexAt {
			r := span{off, extent.RoundUp(s.root.IndexSize, storefile.Unit)}
			s.committed.areas = append(s.committed.areas, &area{span: r, busy: true})
		}
		s.areas = append(s.areas, s.committed.areas...)
	}
	if err := s.space.load(s.usedSpans(entries)); err != nil {
		return err
	}
	for _, a := range s.areas {
		a.span = s.space.widen(a.span) // or it could never be written again
	}
	return nil
}

// usedSpans returns the spans of entries and those that the store holds itself.
func (s *Store) usedSpans(entries []*entry) []span {
	used := append(make([]span, 0, len(entries)+len(s.areas)), s.vacated...)
	for _, a := range s.areas {
		used = append(used, a.span)
	}
	for _, e := range entries {
		for _, r := range runs(e.Chunks, e.Size, s.space.unit) {
			used = append(used, r)
		}
	}
	return used
}

// repair brings both superblocks and both index copies up to s.root. A lagging
// superblock points to space that now counts as free, so this comes before any
// other write.
func (s *Store) repair(roots [2]storefile.Superblock, badCopy bool) error {
	// What was read may have come from a cache that the last writer never flushed.
	if err := s.disk.Sync(); err != nil {
		return err
	}
	for i, root := range roots {
		if root != s.root {
			if err := s.writeSuperblock(i, s.root); err != nil {
				return err
			}
		}
	}
	// Without room the store can still be read, and the next change says that it is full.
	err := s.addAreas(s.sizes.index, 0)
	if badCopy && (err == nil || errors.Is(err, ErrFull)) {
		err = s.recommit(context.Background())
	}
	if errors.Is(err, ErrFull) && s.intact() == nil {
		return nil
	}
	return err
}
