package swap

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"slices"
	"syscall"

	"github.com/nvmeaio/nvmeaio/internal/extent"
	"github.com/nvmeaio/nvmeaio/internal/storefile"
)

const (
	chunkSize = storefile.ChunkSize

	// A run this long moves as fast as any longer one.
	maxRun = 4 << 20
	// The file grows by a sixteenth of its size, within these bounds.
	minGrowth, maxGrowth = 1 << 20, 256 << 20
)

// A span is a range of the store's file.
type span struct{ off, n int64 }

func (r span) end() int64 { return r.off + r.n }

// space hands out the blocks of the file. The store's mutex guards it.
type space struct {
	disk  disk
	unit  int64 // the block: no write covers a part of one
	size  int64 // of the file
	kept  int64 // a size that holds all of the last commit
	limit int64
	free  extent.Set

	// shared counts the further owners of blocks that have several. They exist
	// only in a store that was written with a smaller unit.
	shared map[int64]int
}

// runs yields the stored spans of chunks, which hold size bytes, and where
// each starts within those bytes. Chunks join only on a block border.
func runs(chunks []storefile.Chunk, size, unit int64) iter.Seq2[int64, span] {
	return func(yield func(int64, span) bool) {
		for i := 0; i < len(chunks); {
			start, r := int64(i)*chunkSize, span{chunks[i].Offset, chunkSize}
			for i++; r.off != 0 && i < len(chunks) && chunks[i].Offset == r.end() && r.end()%unit == 0; i++ {
				r.n += chunkSize
			}
			if r.n = min(r.n, size-start); r.off != 0 && !yield(start, r) {
				return
			}
		}
	}
}

// load takes all of the file as free that used does not cover.
func (sp *space) load(used []span) error {
	slices.SortFunc(used, func(a, b span) int { return cmp.Compare(a.off, b.off) })
	sp.shared = make(map[int64]int)
	end := int64(storefile.DataStart)
	for _, r := range used {
		lo, hi := extent.RoundUp(end, sp.unit), extent.RoundDown(r.off, sp.unit)
		switch {
		case r.off < end:
			return fmt.Errorf("%w: offset %d has two owners", ErrCorrupt, r.off)
		case lo > hi:
			sp.shared[hi]++
		default:
			sp.free.Add(lo, hi-lo)
		}
		end = r.end()
	}
	end = extent.RoundUp(end, sp.unit)
	sp.size = max(extent.RoundDown(sp.size, sp.unit), end)
	sp.free.Add(end, sp.size-end)
	return nil
}

// widen adds to a used span the rest of its last block, if that has no other owner.
func (sp *space) widen(r span) span {
	if sp.shared[extent.RoundDown(r.end(), sp.unit)] == 0 {
		r.n = extent.RoundUp(r.end(), sp.unit) - r.off
	}
	return r
}

func (sp *space) release(r span) {
	lo, hi := extent.RoundDown(r.off, sp.unit), extent.RoundUp(r.end(), sp.unit)
	if sp.disown(lo) {
		lo += sp.unit
	}
	if lo < hi && sp.disown(hi-sp.unit) {
		hi -= sp.unit
	}
	sp.free.Add(lo, hi-lo)
}

// disown reports whether block has an owner left besides the one that goes.
func (sp *space) disown(block int64) bool {
	if sp.shared[block] == 0 {
		return false
	}
	sp.shared[block]--
	return true
}

// releaseChunks frees chunks, which hold size bytes, and turns them into zeros.
func (sp *space) releaseChunks(chunks []storefile.Chunk, size int64) {
	for _, r := range runs(chunks, size, sp.unit) {
		sp.release(r)
	}
	clear(chunks)
}

// place finds room for chunks, which are to hold size bytes, in long runs
// where it can. After an error some of them may have a place.
func (sp *space) place(chunks []storefile.Chunk, size int64) error {
	for len(chunks) > 0 {
		want := min(extent.RoundUp(size, sp.unit), maxRun)
		off, ok := sp.free.Take(want)
		if !ok {
			// Fill the holes before the file grows.
			if _, n, found := sp.free.Find(chunkSize); found {
				want = extent.RoundDown(n, chunkSize)
				off, _ = sp.free.Take(want)
			} else if err := sp.grow(min(want, chunkSize) - sp.free.Tail(sp.size)); err != nil {
				return err
			} else {
				continue
			}
		}
		n := storefile.ChunkCount(want)
		for i := range n {
			chunks[i].Offset = off + int64(i)*chunkSize
		}
		chunks, size = chunks[n:], size-want
	}
	return nil
}

// ensure grows the file, in one step, until n bytes of it are free.
func (sp *space) ensure(n int64) error {
	if n <= sp.free.Total() {
		return nil
	}
	return sp.grow(n - sp.free.Total())
}

// take returns n contiguous bytes, a whole number of blocks.
func (sp *space) take(n int64) (span, error) {
	off, ok := sp.free.Take(n)
	if !ok {
		if err := sp.grow(n - sp.free.Tail(sp.size)); err != nil {
			return span{}, err
		}
		off, _ = sp.free.Take(n)
	}
	return span{off, n}, nil
}

// grow adds at least need bytes, a whole number of blocks, to the file.
func (sp *space) grow(need int64) error {
	room := extent.RoundDown(sp.limit-sp.size, sp.unit)
	if need > room {
		return fmt.Errorf("%w: it needs %d more bytes, and its size is capped at %d", ErrFull, need, sp.limit)
	}
	step := extent.RoundUp(min(max(sp.size/16, minGrowth), maxGrowth), sp.unit)
	if step = min(step, room); step > need && sp.extend(step) == nil {
		return nil
	}
	if err := sp.extend(need); err != nil {
		return markFull(fmt.Errorf("it needs %d more bytes: %w", need, err))
	}
	return nil
}

// markFull makes the filesystem's ways to say "no room" match ErrFull. Where it
// cannot reserve space, they come from a write.
func markFull(err error) error {
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) || errors.Is(err, syscall.EFBIG) {
		return fmt.Errorf("%w: %w", ErrFull, err)
	}
	return err
}

func (sp *space) extend(n int64) error {
	err := sp.disk.Allocate(sp.size, n)
	if errors.Is(err, errors.ErrUnsupported) {
		err = sp.disk.Truncate(sp.size + n)
	} else if err != nil {
		_ = sp.disk.Truncate(sp.size) // gives back what the failed call did reserve
	}
	if err != nil {
		return err
	}
	sp.free.Add(sp.size, n)
	sp.size += n
	return nil
}

// trim gives the free end of the file back to the filesystem.
func (sp *space) trim() error {
	size := sp.size - sp.free.Tail(sp.size)
	if err := sp.disk.Truncate(size); err != nil {
		return err
	}
	sp.size, sp.kept = size, size
	sp.free.Cut(size)
	return nil
}

// abandon gives back what the file grew by since the last commit. Nothing may
// be placed afterwards.
func (sp *space) abandon() error {
	if sp.size <= sp.kept {
		return nil
	}
	return sp.disk.Truncate(sp.kept)
}
