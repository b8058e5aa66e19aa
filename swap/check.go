package swap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"

	"github.com/nvmeaio/nvmeaio/internal/storefile"
)

// Check reads the whole store and verifies every tensor, current or committed,
// both superblocks, both copies of the index, and that each block of the file
// has exactly one use. It changes nothing, and commits wait for it, so progress
// must not commit. It is refused during a sweep that updates.
//
// It goes on after damage, and joins one *Error for each finding. Those with a
// Name are the tensors that cannot be read.
func (s *Store) Check(ctx context.Context, progress Progress) error {
	if err := s.begin(s.usable); err != nil {
		return s.wrap("check", err)
	}
	defer s.end()
	if err := acquire(ctx, s.committing); err != nil {
		return s.wrap("check", err)
	}
	defer func() { <-s.committing }()

	s.mu.Lock()
	if s.sweeping {
		s.mu.Unlock()
		return s.wrap("check", errSweeping)
	}
	entries := s.storedEntries()
	findings := []error{s.checkSpace(entries)}
	for _, e := range entries {
		if e.unusable != nil {
			findings = append(findings, tensorError{e.Name, e.unusable})
		}
	}
	s.pin(entries)
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.unpin(entries)
	}()

	findings = append(findings, s.checkRoots()...)
	findings = append(findings, s.checkData(ctx, entries, progress)...)
	for i, err := range findings {
		findings[i] = s.wrap("check", err)
	}
	return errors.Join(findings...)
}

// storedEntries returns each current or committed entry once, in file order.
// It needs the store's mutex.
func (s *Store) storedEntries() []*entry {
	entries := slices.Clone(s.current)
	for _, e := range s.committed.entries {
		if s.tensors[e.Name] != e {
			entries = append(entries, e)
		}
	}
	first := func(e *entry) int64 {
		if len(e.Chunks) == 0 {
			return 0
		}
		return e.Chunks[0].Offset
	}
	slices.SortFunc(entries, func(a, b *entry) int { return cmp.Compare(first(a), first(b)) })
	return entries
}

// checkSpace compares the free space with what follows from entries.
func (s *Store) checkSpace(entries []*entry) error {
	want := space{unit: s.space.unit, size: s.space.size}
	if err := want.load(s.usedSpans(entries)); err != nil {
		return err
	}
	if s.calls > 1 {
		return nil // other calls hold space that no entry here accounts for
	}
	next, stop := iter.Pull2(want.free.All())
	defer stop()
	same := want.free.Total() == s.space.free.Total()
	for off, n := range s.space.free.All() {
		wantOff, wantN, _ := next()
		same = same && off == wantOff && n == wantN
	}
	if !same {
		return fmt.Errorf("%w: the free space is not what the tensors leave", ErrCorrupt)
	}
	return nil
}

func (s *Store) checkRoots() (findings []error) {
	if s.temporary {
		return nil
	}
	roots, errs := s.readSuperblocks()
	for i, err := range errs {
		// A crash can leave B one step behind A, which for a new store is absent.
		absent := errors.Is(err, ErrNotStore)
		if i == 1 && (absent && s.root.Generation == 0 || err == nil && roots[i].Generation+1 == s.root.Generation) {
			continue
		}
		if absent || err == nil && roots[i] != s.root && s.intact() == nil {
			err = fmt.Errorf("%w: it was overwritten", ErrCorrupt)
		}
		if err != nil {
			findings = append(findings, fmt.Errorf("superblock %c: %w", 'A'+i, err))
		}
	}
	if s.root.Generation > 0 {
		for i, off := range s.root.IndexAt {
			if err := storefile.VerifyIndex(meteredDisk{s}, off, s.root); err != nil {
				findings = append(findings, fmt.Errorf("index copy %d: %w", i+1, err))
			}
		}
	}
	return findings
}

func (s *Store) checkData(ctx context.Context, entries []*entry, progress Progress) (findings []error) {
	count := counter{progress: progress}
	for _, e := range entries {
		count.total += e.Size
	}
	var last *entry
	f := s.newFlow(ctx, false)
	f.damaged = func(e *entry, err error) {
		if e != last {
			last, findings = e, append(findings, tensorError{e.Name, err})
		}
	}
	err := f.run(func() {
		for _, e := range entries {
			f.addCopied(e, 0, e.Size, func(p []byte, _ int64) error {
				count.add(len(p))
				return nil
			})
		}
	})
	return append(findings, err)
}
