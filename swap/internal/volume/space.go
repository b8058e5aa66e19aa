package volume

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/nvmeaio/nvmeaio/internal/extent"
	"github.com/nvmeaio/nvmeaio/swap/internal/format"
)

// An Extent is a range of the file, in whole units of the format.
type Extent struct{ Offset, Length int64 }

// End returns the offset after e.
func (e Extent) End() int64 { return e.Offset + e.Length }

// AppendExtents appends the space that runs take.
func AppendExtents(extents []Extent, runs []format.Run) []Extent {
	for _, r := range runs {
		e := Extent{r.Offset, extent.RoundUp(r.Length, format.Unit)}
		if n := len(extents); n > 0 && extents[n-1].End() == e.Offset {
			extents[n-1].Length += e.Length
		} else {
			extents = append(extents, e)
		}
	}
	return extents
}

// space is the free part of the file. No system call runs under its mutex.
type space struct {
	mu       sync.Mutex
	block    int64
	size     int64 // of the file
	reserved int64 // so much of the free space is only for catalog pages
	free     extent.Set

	// partial has a bit for each free unit of the blocks that are partly in use.
	// Only a disk with blocks larger than the unit has such blocks.
	partial map[int64]uint16
}

// load takes all of the file as free that used does not cover.
func (sp *space) load(used []Extent) error {
	slices.SortFunc(used, func(a, b Extent) int { return cmp.Compare(a.Offset, b.Offset) })
	sp.partial = make(map[int64]uint16)
	end := int64(format.DataStart)
	for _, e := range used {
		if e.Offset < end {
			return fmt.Errorf("%w: offset %d has two owners", format.ErrCorrupt, e.Offset)
		}
		sp.release(end, e.Offset)
		end = e.End()
	}
	sp.size = max(extent.RoundDown(sp.size, sp.block), extent.RoundUp(end, sp.block))
	sp.release(end, sp.size)
	return nil
}

func (sp *space) release(start, end int64) {
	lo := min(extent.RoundUp(start, sp.block), end)
	hi := max(extent.RoundDown(end, sp.block), lo)
	sp.releasePartial(start, lo)
	sp.free.Add(lo, hi-lo)
	sp.releasePartial(hi, end)
}

// releasePartial frees a range within one block. The block can be written again
// only once all of it is free.
func (sp *space) releasePartial(start, end int64) {
	if start == end {
		return
	}
	units := func(n int64) uint16 { return uint16(1<<(n/format.Unit) - 1) }
	block := extent.RoundDown(start, sp.block)
	if sp.partial[block] |= units(end-block) &^ units(start-block); sp.partial[block] == units(sp.block) {
		delete(sp.partial, block)
		sp.free.Add(block, sp.block)
	}
}

// SetUsed tells a new volume which extents are in use. All the rest is free.
func (v *Volume) SetUsed(used []Extent) error {
	v.space.mu.Lock()
	defer v.space.mu.Unlock()
	err := v.space.load(used)
	v.durable.Store(v.space.size)
	return err
}

// Free gives extents back.
func (v *Volume) Free(extents []Extent) {
	// In batches, so that freeing millions holds up no other call.
	for batch := range slices.Chunk(extents, 256) {
		v.space.mu.Lock()
		for _, e := range batch {
			v.space.release(e.Offset, e.End())
		}
		v.space.mu.Unlock()
	}
}

// Size returns the length of the file.
func (v *Volume) Size() int64 {
	v.space.mu.Lock()
	defer v.space.mu.Unlock()
	return v.space.size
}

// FreeBytes returns the space that data can take without the file growing.
func (v *Volume) FreeBytes() int64 {
	v.space.mu.Lock()
	defer v.space.mu.Unlock()
	return max(v.space.free.Total()-v.space.reserved, 0)
}

// SpaceChecker notes what is free now. The function that it returns checks that
// this is exactly what the extents that are in use now leave.
func (v *Volume) SpaceChecker() func(used []Extent) error {
	sp := &v.space
	sp.mu.Lock()
	defer sp.mu.Unlock()
	free, partial, want := sp.freeExtents(), maps.Clone(sp.partial), &space{block: sp.block, size: sp.size}
	return func(used []Extent) error {
		if err := want.load(used); err != nil {
			return err
		}
		if !slices.Equal(free, want.freeExtents()) || !maps.Equal(partial, want.partial) {
			return fmt.Errorf("%w: the free space is not what the tensors leave", format.ErrCorrupt)
		}
		return nil
	}
}

func (sp *space) freeExtents() (free []Extent) {
	for off, n := range sp.free.All() {
		free = append(free, Extent{off, n})
	}
	return free
}
