package catalog

import (
	"github.com/nvmeaio/nvmeaio/swap/internal/format"
)

// A reserve is what the working set knows of the pages that commits will need.
// The volume keeps that much free from data, so a full store can still delete
// and commit, again and again.
type reserve struct {
	tally     tally // of the working set
	unwritten int64 // pages of the large records that no commit has yet

	// listPages is the size of the list of snapshots. While there is a list, the
	// pages of the last commit may outlive it.
	listPages int64
	hasList   bool
}

// replace notes that after takes the place of before. Either may be nil, and
// beforeIsNew says that no commit has before.
func (page layout) replace(r *reserve, before, after *Entry, beforeIsNew bool) {
	page.count(&r.tally, before, -1)
	page.count(&r.tally, after, 1)
	if r.unwritten += page.largePages(after); beforeIsNew {
		r.unwritten -= page.largePages(before)
	}
}

// bytesFor returns the free space that r stands for, after the commit of base.
//
// However much is deleted, the next commit writes at most maxRewritten pages, and
// the one after it as many again. It can count on the pages that base frees.
func (page layout) bytesFor(r reserve, base *version) int64 {
	most := max(page.maxRewritten(r.tally), page.maxRewritten(base.tally)) // Rollback can bring base back
	pages := r.unwritten + base.looseLarge + 2*most + r.listPages
	if leaves := int64(len(base.leaves)); !r.hasList {
		pages -= min(max(leaves-base.tally.largeRecords, 0)+format.PagesAbove(leaves), most)
	}
	return 2 * pages * int64(page)
}

// The methods below need changeMu.

// plan adds to r that after takes the place of the current entry before.
func (w *WorkingSet) plan(r *reserve, before, after *Entry) {
	w.page.replace(r, before.durable(), after.durable(), before != nil && before.isNew)
}

func (w *WorkingSet) reserveBytes(r reserve) int64 {
	if w.vol.Temporary() {
		return 0
	}
	return w.page.bytesFor(r, w.base) + w.promised
}

// secure makes the volume keep the space for r, or fails.
func (w *WorkingSet) secure(r reserve) error { return w.vol.Reserve(w.reserveBytes(r)) }

// settle makes the volume keep the space for the present state. That drops what
// was secured for the edits of running puts, so they have to be planned again.
func (w *WorkingSet) settle() {
	w.revision++
	w.vol.SetReserve(w.reserveBytes(w.reserve))
}
