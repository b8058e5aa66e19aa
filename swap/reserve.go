package swap

import (
	"fmt"
	"slices"

	"github.com/nvmeaio/nvmeaio/internal/extent"
	"github.com/nvmeaio/nvmeaio/internal/storefile"
)

// indexAreas is how many areas with room for the index a store keeps: the
// commits take turns between two pairs. So a commit never needs new space, and
// a full store can delete and commit, again and again.
const indexAreas = 4

// An area is a span that is set aside for a copy of the index.
type area struct {
	span
	busy bool // a superblock points to it, or soon may
}

// The methods here need the store's mutex.

func (s *Store) fits(a *area, size int64) bool { return a.n >= size && (a.off|a.n)%s.space.unit == 0 }

// reserveIndex makes room for an index that is about to grow to size.
func (s *Store) reserveIndex(size int64) error {
	if size > storefile.MaxIndexSize {
		return fmt.Errorf("%w: its index would pass the limit of 4 GiB", ErrFull)
	}
	// The slack keeps a growing store from coming here for every tensor.
	if s.reserveAreas(size, size/2) == nil {
		return nil
	}
	return s.reserveAreas(size, 0)
}

// reserveAreas adds the areas that an index of size lacks, or none.
func (s *Store) reserveAreas(size, slack int64) error {
	old := len(s.areas)
	err := s.addAreas(size, slack)
	if err != nil {
		for _, a := range s.areas[old:] {
			s.space.release(a.span)
		}
		s.areas = s.areas[:old]
	}
	return err
}

// addAreas is reserveAreas, but keeps those that it got before an error: after
// a move to a disk with larger blocks, two can be all that there is room for.
func (s *Store) addAreas(size, slack int64) error {
	if s.temporary {
		return nil
	}
	size = max(size, s.committed.indexSize) // Rollback can bring that one back
	lacking := indexAreas
	for _, a := range s.areas {
		if s.fits(a, size) {
			lacking--
		}
	}
	for range lacking {
		r, err := s.space.take(extent.RoundUp(size+slack, s.space.unit))
		if err != nil {
			return err
		}
		s.areas = append(s.areas, &area{span: r})
	}
	s.dropAreas(func(a *area) bool { return !s.fits(a, size) })
	return nil
}

// dropAreas frees the idle areas that drop picks.
func (s *Store) dropAreas(drop func(*area) bool) {
	s.areas = slices.DeleteFunc(s.areas, func(a *area) bool {
		if a.busy || !drop(a) {
			return false
		}
		s.space.release(a.span)
		return true
	})
}

// claimAreas returns two idle areas for an index of size, now busy.
func (s *Store) claimAreas(size int64) (pair []*area, err error) {
	// Only a store that moved to a disk with larger blocks can be short of them.
	err = s.addAreas(size, 0)
	for _, a := range s.areas {
		if !a.busy && s.fits(a, size) && len(pair) < 2 {
			pair = append(pair, a)
		}
	}
	if len(pair) < 2 {
		return nil, err
	}
	pair[0].busy, pair[1].busy = true, true
	return pair, nil
}
