package catalog

import (
	"cmp"
	"context"
	"slices"

	"github.com/nvmeaio/nvmeaio/swap/internal/format"
	"github.com/nvmeaio/nvmeaio/swap/internal/volume"
)

// Moving data frees room that pages can move to, and the other way round.
const compactPasses = 4

// A Copy asks for parts of a tensor to be read, checked and written to new places.
type Copy struct {
	From    format.Tensor
	To      []format.Run
	Damaged bool // set by the copier if From cannot be read; it then stays where it is
}

// A Copier makes copies. Expect tells it beforehand how many bytes are coming.
type Copier interface {
	Expect(bytes int64)
	Copy(copies []Copy) error
}

// Compact moves data and pages from the end of the file into free space, and
// then shortens the file. It commits no change.
func (c *Catalog) Compact(ctx context.Context, copier Copier) error {
	if err := c.lock(ctx); err != nil {
		return err
	}
	defer c.unlock()
	c.callsBack.Store(true)
	defer c.callsBack.Store(false)
	if err := c.vol.Unchanged(c.roots.Load().super); err != nil {
		return err
	}
	for range compactPasses {
		changed, err := c.compactOnce(ctx, copier)
		if err != nil {
			return err
		} else if !changed {
			break
		}
	}
	return c.vol.Trim(ctx)
}

func (c *Catalog) compactOnce(ctx context.Context, copier Copier) (changed bool, err error) {
	uncommitted, _, err := c.Working.holdUncommitted()
	if err != nil {
		return false, err
	}
	defer uncommitted.Release()
	if err := c.upgrade(ctx); err != nil {
		return false, err
	}
	if _, err := c.reclaim(ctx); err != nil {
		return false, err
	}

	pages := c.newPageWriter(ctx)
	defer pages.close()
	pages.noGrow = true
	limit := c.vol.Size() - c.vol.FreeBytes()
	r := c.newRelocation(pages, func(n *node) bool {
		return slices.ContainsFunc(n.extents, func(e volume.Extent) bool { return e.End() > limit })
	})
	defer func() {
		for s := range r.moves {
			c.abandon(r.moves, s)
		}
	}()
	copier.Expect(c.planMoves(r, uncommitted, limit))
	copyData := func(entries []*Entry) error { return c.copyData(r.moves, entries, copier) }
	if err = copyData(uncommitted.Entries); err == nil {
		changed, err = r.run(copyData)
	}
	if volume.IsShortage(err) {
		return false, nil // the free space does not even hold the new pages, so there is little to gain
	}
	return changed, err
}

// planMoves finds lower places for the data above limit, and returns its bytes.
func (c *Catalog) planMoves(r *relocation, uncommitted *Hold, limit int64) (bytes int64) {
	all := walkAll(r.roots)
	var pageBytes int64
	for _, n := range all.nodes {
		pageBytes += r.pages.blocksOf(n)
	}
	// The new pages need room too, and are a little longer if their runs are cut.
	keep := min(2*pageBytes, c.vol.FreeBytes()/2)

	fixed := make(map[*storage]bool)
	for _, s := range r.fixed.storages {
		fixed[s] = true
	}
	type candidate struct {
		*storage
		end int64
	}
	var high []candidate
	for _, s := range append(all.storages, uncommitted.storages...) {
		var end int64
		for _, run := range s.runs {
			end = max(end, run.Offset+run.Length)
		}
		if end > limit && !fixed[s] {
			high, fixed[s] = append(high, candidate{s, end}), true
		}
	}
	// The highest first, as they decide the file's length.
	slices.SortFunc(high, func(a, b candidate) int { return cmp.Compare(b.end, a.end) })
	for _, s := range high {
		if runs, parts := c.vol.PlaceLower(s.runs, limit, keep); len(parts) > 0 {
			r.moves[s.storage] = &move{runs: runs, parts: parts}
			for _, part := range parts {
				bytes += part.Length
			}
		}
	}
	return bytes
}

// copyData makes the moves of entries that are still to be made.
func (c *Catalog) copyData(moves moves, entries []*Entry, copier Copier) error {
	var copies []Copy
	var storages []*storage
	for _, e := range entries {
		if m := moves[e.storage]; m != nil && !m.copied {
			m.copied = true
			copies, storages = append(copies, Copy{From: e.tensor(e.runs()), To: m.parts}), append(storages, e.storage)
		}
	}
	if len(copies) == 0 {
		return nil
	}
	err := copier.Copy(copies)
	for i, s := range storages {
		if copies[i].Damaged {
			c.abandon(moves, s)
		}
	}
	return err
}

func (c *Catalog) abandon(moves moves, s *storage) {
	c.vol.Free(volume.AppendExtents(nil, moves[s].parts))
	delete(moves, s)
}

// move switches data to its new places, and empties moves. The old places are
// free once no call reads there.
func (o *owners) move(moves moves) {
	for s, m := range moves {
		o.update([]*storage{s}, func(s *storage) {
			for _, part := range m.parts {
				old := slices.Collect(format.Between(s.runs, part.Start, part.End()))
				o.vacated[s] = volume.AppendExtents(o.vacated[s], old)
			}
			s.runs = m.runs
		})
	}
	clear(moves)
}
