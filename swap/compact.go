package swap

import (
	"context"
	"slices"

	"github.com/nvmeaio/nvmeaio/internal/extent"
	"github.com/nvmeaio/nvmeaio/internal/storefile"
)

// Moving data frees room that the index can move to, and the other way round.
const compactPasses = 3

// Compact shrinks the file: it moves data from the end into free space and
// gives the end back to the filesystem. It needs no extra room, and is safe
// against crashes. It is refused during a sweep that updates.
//
// It commits no change, so space that the last commit holds stays in use:
// commit first. Tensors that are damaged or being read stay where they are.
// Commits wait for it, so progress must not commit.
func (s *Store) Compact(ctx context.Context, progress Progress) (err error) {
	defer func() { err = s.wrap("compact", err) }()
	if err := s.begin(s.writable); err != nil {
		return err
	}
	defer s.end()
	if err := acquire(ctx, s.committing); err != nil {
		return err
	}
	defer func() { <-s.committing }()
	count := &counter{progress: progress}
	for range compactPasses {
		moves, indexHoldsEnd, err := s.planMoves()
		if err == nil {
			err = s.copyMoves(ctx, moves, count)
		}
		if moved := s.applyMoves(moves, err == nil); err != nil {
			return err
		} else if !moved && !indexHoldsEnd {
			break
		}
		if err := s.recommit(ctx); err != nil {
			return err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lowerAreas()
	return s.space.trim()
}

// A move is a tensor with the new places of some of its chunks.
type move struct {
	from    *entry
	to      *entry // its other chunks are zero
	damaged bool
}

// lowerAreas swaps the idle index areas for the lowest that fit.
func (s *Store) lowerAreas() {
	s.dropAreas(func(*area) bool { return true })
	_ = s.addAreas(s.sizes.index, 0) // has at least the room that was just freed
}

func (s *Store) planMoves() (moves []*move, indexHoldsEnd bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.sweeping {
		return nil, false, errSweeping
	}
	if err := s.intact(); err != nil {
		return nil, false, err
	}
	s.lowerAreas()
	target := s.space.size - s.space.free.Total()
	// The highest first, as they decide the file's length.
	for _, e := range slices.Backward(s.storedEntries()) {
		if e.readers > 0 {
			continue
		}
		var m *move
		for i, c := range e.Chunks {
			n := extent.RoundUp(min(e.Size-int64(i)*chunkSize, chunkSize), s.space.unit)
			if c.Offset == 0 || c.Offset+n <= target {
				continue
			}
			if off, _, ok := s.space.free.Find(n); !ok || off > c.Offset {
				continue
			}
			if m == nil {
				m = &move{from: e, to: newEntry(e.info(), e.Size)}
				moves = append(moves, m)
				s.pin([]*entry{e})
			}
			m.to.Chunks[i].Offset, _ = s.space.free.Take(n)
		}
	}
	// An earlier Compact may have failed between its moves and their commit.
	return moves, len(s.vacated) > 0 || slices.ContainsFunc(s.committed.areas, func(a *area) bool { return a.end() > target }), nil
}

func (s *Store) copyMoves(ctx context.Context, moves []*move, count *counter) error {
	for _, m := range moves {
		for _, r := range runs(m.to.Chunks, m.to.Size, storefile.Unit) {
			count.total += r.n
		}
	}
	byEntry := make(map[*entry]*move, len(moves))
	in, out := s.newFlow(ctx, false), s.newFlow(ctx, true)
	in.damaged = func(e *entry, _ error) { byEntry[e].damaged = true }
	var readErr error
	writeErr := out.run(func() {
		readErr = in.run(func() {
			for _, m := range moves {
				byEntry[m.from] = m
				for start, r := range runs(m.to.Chunks, m.to.Size, storefile.Unit) {
					in.addCopied(m.from, start, start+r.n, func(data []byte, off int64) error {
						out.addCopied(m.to, off, off+int64(len(data)), func(p []byte, _ int64) error {
							copy(p, data)
							return nil
						})
						count.add(len(data))
						return out.err
					})
				}
			}
		})
	})
	if writeErr != nil {
		return writeErr
	}
	return readErr
}

// applyMoves switches the tensors to their new places, if copied is set and
// nobody else has started to read them, and frees the new places otherwise.
func (s *Store) applyMoves(moves []*move, copied bool) (moved bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, m := range moves {
		if e := m.from; copied && !m.damaged && e.readers == 1 {
			moved = true
			for i, c := range m.to.Chunks {
				if c.Offset != 0 {
					s.vacated = append(s.vacated, span{e.Chunks[i].Offset, min(e.Size-int64(i)*chunkSize, chunkSize)})
					e.Chunks[i] = c
				}
			}
		} else {
			s.space.releaseChunks(m.to.Chunks, m.to.Size)
		}
		s.unpin([]*entry{m.from})
	}
	return moved
}
