package catalog

import (
	"context"
	"errors"

	"github.com/nvmeaio/nvmeaio/internal/tensor"
	"github.com/nvmeaio/nvmeaio/swap/internal/format"
)

// A Role is what a sweep does with a tensor.
type Role uint8

// The roles. A sweep gives the tensors of the last two a new value.
const (
	Read Role = iota
	Update
	Write // does not read the old value
)

// A Sweep has claimed tensors in order to give them new values, piece by piece.
// It must be ended with End. Old and New are safe for concurrent use until then.
type Sweep struct {
	Old *Hold
	New *Hold // after Place: the new values, in the order of the names that get one

	set     *WorkingSet
	edits   []edit
	inPlace []bool // for each edit
}

// Claim starts a sweep over the named tensors. Until its End, no other call can
// use those that it replaces, and no other sweep can replace any.
func (w *WorkingSet) Claim(ctx context.Context, names []string, roles []Role) (*Sweep, error) {
	if err := w.replacing.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer w.replacing.Release(1)
	w.changeMu.Lock()
	defer w.changeMu.Unlock()
	if err := w.settled(); err != nil {
		return nil, err
	}
	s, entries := &Sweep{set: w, edits: make([]edit, 0, len(names))}, make([]*Entry, len(names))
	for i, name := range names {
		find := w.usable
		if roles[i] == Write {
			find = w.existing // a spoiled scratch tensor can be replaced
		}
		e, err := find(name)
		if err != nil {
			return nil, err
		}
		if entries[i] = e; roles[i] != Read {
			next := &Entry{Name: e.Name, DType: e.DType, Shape: e.Shape, Size: e.Size, Scratch: e.Scratch}
			s.edits = append(s.edits, edit{e.key(), e, next})
		}
	}

	w.mu.Lock()
	defer w.mu.Unlock()
	var twice *Entry
	for _, e := range s.edits {
		if e.before.state == sweeping {
			twice = e.before
		}
		e.before.state = sweeping
	}
	for i, e := range entries {
		if roles[i] == Read && e.state == sweeping {
			twice = e
		}
	}
	if twice != nil {
		s.unclaim()
		return nil, tensor.Failed(twice.Name, errors.New("a tensor that is updated or written can be named only once"))
	}
	s.inPlace = w.owners.onlyUncommitted(s.edits)
	s.Old, w.sweeping = w.hold(entries), true
	w.revision++
	return s, nil
}

// settled returns why the contents are not a state to build on. It needs changeMu.
func (w *WorkingSet) settled() error {
	switch {
	case w.sweeping:
		return ErrSweeping
	case w.incomplete:
		return ErrIncompleteSweep
	}
	return nil
}

// onlyUncommitted reports, for each edit, whether the working set is the only
// owner of the old data. Nobody else will look at that, so a sweep may overwrite it.
func (o *owners) onlyUncommitted(edits []edit) []bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	only := make([]bool, len(edits))
	for i, e := range edits {
		s := e.before.storage
		only[i] = s != nil && s.uncommitted && !s.rooted && s.calls == 0
	}
	return only
}

// Place takes all the space of the new values, so that a sweep which starts
// cannot run out of it. order has each index of New once, in the order in which
// the values should lie in the file.
func (s *Sweep) Place(ctx context.Context, order []int) error {
	w, entries, ordered := s.set, make([]*Entry, len(s.edits)), make([]*Entry, len(s.edits))
	for i, e := range s.edits {
		ordered[i] = s.edits[order[i]].after
		if entries[i] = e.after; s.inPlace[i] {
			e.after.storage, e.after.sums = e.before.storage, make([]uint32, format.ChunkCount(e.after.Size))
		}
	}
	inPlace := func(i int) bool { return s.inPlace[order[i]] }
	w.measureDrives(ctx, ordered, inPlace)
	return w.withRoom(ctx, func() error {
		w.changeMu.Lock()
		defer w.changeMu.Unlock()
		err := w.place(ordered, inPlace, func() error {
			r := w.reserve
			for _, e := range s.edits {
				w.plan(&r, e.before, e.after)
			}
			need := w.reserveBytes(r)
			if err := w.vol.Reserve(need); err != nil {
				return err
			}
			w.promised = max(need-w.reserveBytes(w.reserve), 0)
			return nil
		})
		if err == nil {
			s.New = w.owners.hold(entries)
		}
		return err
	})
}

// End switches to the new values if complete is set. Otherwise it keeps the old
// ones, and marks as spoiled those whose index in New is touched.
func (s *Sweep) End(complete bool, touched func(i int) bool) {
	w := s.set
	w.changeMu.Lock()
	defer w.changeMu.Unlock()
	defer s.Old.Release()
	if s.New != nil {
		defer s.New.Release()
	}
	w.sweeping, w.promised = false, 0
	if complete {
		w.apply(s.edits, nil)
		return
	}
	w.settle()
	w.mu.Lock()
	defer w.mu.Unlock()
	for i, e := range s.edits {
		if !touched(i) {
			continue
		}
		// No commit has a scratch tensor, so a spoiled one is in the way of none.
		if w.spoiled[e.key.name] = e.before; !e.before.Scratch {
			w.incomplete = true
			w.edits++
		}
	}
	s.unclaim()
}

// unclaim lets other calls use the old values again. It needs both locks.
func (s *Sweep) unclaim() {
	for _, e := range s.edits {
		if e.before.state = usable; s.set.spoiled[e.key.name] != nil {
			e.before.state = spoiled
		}
	}
}
