package volume

import (
	"errors"
	"fmt"

	"github.com/nvmeaio/nvmeaio/internal/extent"
	"github.com/nvmeaio/nvmeaio/swap/internal/format"
)

// A run this long moves as fast as any longer one.
const longRun = 4 << 20

// A shortage is the error of a call that needs a longer file. No call here
// grows the file, so they can run under a lock; WithGrowth does it for them.
type shortage struct {
	bytes int64
	size  int64 // of the file at the time
}

func (s shortage) Error() string { return fmt.Sprintf("%v: it needs %d more bytes", ErrFull, s.bytes) }
func (s shortage) Unwrap() error { return ErrFull }

// IsShortage reports whether err only says that the file would have to grow.
func IsShortage(err error) bool {
	_, ok := errors.AsType[shortage](err)
	return ok
}

// ensure checks that n bytes are free.
func (sp *space) ensure(n int64) error {
	if lacking := n - sp.free.Total(); lacking > 0 {
		return shortage{extent.RoundUp(lacking, sp.block), sp.size}
	}
	return nil
}

// Reserve keeps at least n free bytes from data, for the pages of later commits.
// It fails if that is more than before, and more than is free.
func (v *Volume) Reserve(n int64) error {
	sp := &v.space
	sp.mu.Lock()
	defer sp.mu.Unlock()
	if err := sp.ensure(n); err != nil && n > sp.reserved {
		return err
	}
	sp.reserved = max(sp.reserved, n)
	return nil
}

// SetReserve makes the reserve exactly n bytes. If less is free, the next data
// to be placed makes up for it.
func (v *Volume) SetReserve(n int64) {
	v.space.mu.Lock()
	defer v.space.mu.Unlock()
	v.space.reserved = n
}

// Place finds room for values of the given sizes, all or none, and returns the
// runs of each. Values that follow each other lie side by side where they can,
// so that their transfers merge.
func (v *Volume) Place(sizes []int64) ([][]format.Run, error) {
	sp := &v.space
	sp.mu.Lock()
	defer sp.mu.Unlock()
	var left int64
	for _, size := range sizes {
		left += extent.RoundUp(size, sp.block)
	}
	if err := sp.ensure(left + sp.reserved); err != nil && left > 0 {
		return nil, err
	}
	placed := make([][]format.Run, len(sizes))
	var hole Extent // taken from the free space, and not yet used up
	defer func() { sp.release(hole.Offset, hole.End()) }()
	for i, size := range sizes {
		for r := (format.Run{Length: size}); r.Length > 0; {
			want := extent.RoundUp(r.Length, sp.block)
			if hole.Length < min(want, longRun) {
				sp.release(hole.Offset, hole.End())
				if hole = sp.takeHole(want); hole.Length == 0 {
					err := shortage{max(left-sp.free.Tail(sp.size), sp.block), sp.size}
					sp.unplace(placed)
					return nil, err
				}
			}
			part := sp.fill(&hole, r)
			placed[i] = format.AppendRun(placed[i], part)
			r, left = r.Cut(part.End(), size), left-extent.RoundUp(part.Length, sp.block)
		}
	}
	return placed, nil
}

// takeHole takes the lowest free range that is good for want bytes. Failing
// that it takes one that holds a chunk, so that holes fill before the file grows.
func (sp *space) takeHole(want int64) Extent {
	for _, least := range []int64{longRun, format.ChunkSize} {
		if off, n, ok := sp.free.Find(min(want, least)); ok {
			sp.free.Take(n)
			return Extent{off, n}
		}
	}
	return Extent{}
}

// fill puts as many of r's chunks into hole as fit, and returns those.
func (sp *space) fill(hole *Extent, r format.Run) format.Run {
	if r.Offset = hole.Offset; r.Length > hole.Length {
		r.Length = extent.RoundDown(hole.Length, format.ChunkSize)
	}
	taken := extent.RoundUp(r.Length, sp.block)
	hole.Offset, hole.Length = hole.Offset+taken, hole.Length-taken
	sp.release(r.Offset+extent.RoundUp(r.Length, format.Unit), hole.Offset)
	return r
}

func (sp *space) unplace(placed [][]format.Run) {
	var extents []Extent
	for _, runs := range placed {
		extents = AppendExtents(extents, runs)
	}
	for _, e := range extents {
		sp.release(e.Offset, e.End())
	}
}

// PlacePages takes the lowest free blocks for both copies of n pages. It may use
// the reserve, but must leave keep bytes free.
func (v *Volume) PlacePages(n, keep int64) (copies [2][]Extent, _ error) {
	sp := &v.space
	sp.mu.Lock()
	defer sp.mu.Unlock()
	if err := sp.ensure(2*n*sp.block + keep); err != nil {
		return copies, err
	}
	for i := range copies {
		for left := n * sp.block; left > 0; {
			off, length, _ := sp.free.Find(sp.block)
			length = min(length, left)
			sp.free.Take(length)
			copies[i], left = append(copies[i], Extent{off, length}), left-length
		}
	}
	return copies, nil
}

// PlaceLower finds lower places for the chunks of runs that end above limit, as
// far as that leaves keep bytes free beside the reserve. It returns the runs
// that the value would then have, and those parts of them that are new.
func (v *Volume) PlaceLower(runs []format.Run, limit, keep int64) (all, moved []format.Run) {
	sp := &v.space
	sp.mu.Lock()
	defer sp.mu.Unlock()
	for _, r := range runs {
		end := r.End()
		if r.Offset+r.Length <= limit {
			all = format.AppendRun(all, r)
			continue
		}
		if below := extent.RoundDown(limit-r.Offset, format.ChunkSize); below > 0 {
			all, r = format.AppendRun(all, r.Cut(r.Start, r.Start+below)), r.Cut(r.Start+below, end)
		}
		for r.Length > 0 {
			least := extent.RoundUp(min(r.Length, format.ChunkSize), sp.block)
			off, n, ok := sp.free.Find(least)
			hole := Extent{off, min(n, extent.RoundDown(sp.free.Total()-sp.reserved-keep, sp.block))}
			if !ok || off > r.Offset || hole.Length < least {
				all = format.AppendRun(all, r)
				break
			}
			sp.free.Take(hole.Length)
			part := sp.fill(&hole, r)
			sp.release(hole.Offset, hole.End())
			all, moved, r = format.AppendRun(all, part), format.AppendRun(moved, part), r.Cut(part.End(), end)
		}
	}
	return all, moved
}
