package swap

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"

	"github.com/nvmeaio/nvmeaio/internal/extent"
)

const (
	// Larger buffers gain nothing, and make the first read and the last write,
	// which nothing overlaps, longer.
	maxSweepBuffer = 8 << 20
	// Buffers beyond one for each worker, so that the disk always has a queue.
	spareBuffers = 7
)

// A sweepPlan says how groups are cut into tiles, and holds their tensors.
type sweepPlan struct {
	store      *Store
	groups     []plannedGroup
	updates    bool
	bufferSize int64
	buffers    int
}

type plannedGroup struct {
	members  []member
	updated  int // the first so many members
	elements int64
	step     int64 // tiles begin at multiples of this, where every member has a chunk border
}

type member struct {
	old, next *entry // next is nil for a tensor that is only read
	bits      int64
}

func (m member) bytes(elements int64) int64 { return elements * m.bits / 8 }

// memory returns what a tile of so many elements takes in a buffer.
func (p *sweepPlan) memory(g plannedGroup, elements int64) (n int64) {
	for _, m := range g.members {
		n += p.store.padded(m.bytes(elements))
	}
	return n
}

// loads yields the tiles that go into each buffer.
func (p *sweepPlan) loads() iter.Seq[[]tile] {
	return func(yield func([]tile) bool) {
		var tiles []tile
		room := p.bufferSize
		for i, g := range p.groups {
			for off := int64(0); off < g.elements; {
				n := g.elements - off
				if p.memory(g, n) > room {
					n = room / p.memory(g, g.step) * g.step
				}
				if n > 0 {
					tiles = append(tiles, tile{group: i, offset: off, len: n})
					off, room = off+n, room-p.memory(g, n)
					continue
				}
				if !yield(tiles) {
					return
				}
				tiles, room = nil, p.bufferSize
			}
		}
		if len(tiles) > 0 {
			yield(tiles)
		}
	}
}

// beginSweep checks all that can be known beforehand, and takes the tensors.
// Unless it fails, endSweep must follow.
func (s *Store) beginSweep(ctx context.Context, groups []Group, budget int64, workers int) (*sweepPlan, error) {
	p := &sweepPlan{store: s}
	names, updated := []string{}, make(map[string]bool)
	for _, g := range groups {
		p.updates = p.updates || len(g.Update) > 0
		for i, name := range slices.Concat(g.Update, g.Read) {
			was, seen := updated[name]
			if updated[name] = i < len(g.Update); seen && (was || updated[name]) {
				return nil, tensorError{name, errors.New("a tensor that is updated can be named only once")}
			}
			names = append(names, name)
		}
	}
	if err := s.awaitPutsOf(ctx, names); err != nil {
		return nil, err
	}
	return p, s.begin(func() error {
		if err := s.maySweep(p.updates); err != nil {
			return err
		}
		for i, g := range groups {
			if err := p.addGroup(i, g); err != nil {
				return err
			}
		}
		if err := p.size(budget, workers); err != nil {
			return err
		}
		if err := p.makeRoom(); err != nil {
			return err
		}
		for m := range p.members() {
			if s.pin([]*entry{m.old}); m.next != nil {
				m.next.refs, m.old.unusable = 1, errSweeping
			}
		}
		s.sweeping = s.sweeping || p.updates
		return nil
	})
}

func (s *Store) maySweep(updates bool) error {
	switch {
	case !updates:
		return s.usable()
	case s.sweeping:
		return errSweeping
	case s.incomplete:
		return ErrIncompleteSweep
	}
	return s.writable()
}

func (p *sweepPlan) members() iter.Seq[member] {
	return func(yield func(member) bool) {
		for _, g := range p.groups {
			for _, m := range g.members {
				if !yield(m) {
					return
				}
			}
		}
	}
}

func (p *sweepPlan) addGroup(index int, g Group) error {
	planned := plannedGroup{updated: len(g.Update)}
	for i, name := range slices.Concat(g.Update, g.Read) {
		e := p.store.tensors[name]
		if e == nil {
			return tensorError{name, errNoTensor}
		} else if e.unusable != nil {
			return tensorError{name, e.unusable}
		}
		m := member{old: e, bits: int64(DType(e.DType).Bits())}
		if i < planned.updated {
			m.next = newEntry(e.info(), e.Size)
		}
		elements := e.Size * 8 / m.bits
		if i > 0 && elements != planned.elements {
			return tensorError{name, fmt.Errorf("it has %d elements, but %.200q of group %d has %d", elements, planned.members[0].old.Name, index, planned.elements)}
		}
		// Only the power of two in bits helps to reach a chunk border.
		planned.elements, planned.step = elements, max(planned.step, chunkSize*8/(m.bits&-m.bits))
		planned.members = append(planned.members, m)
	}
	p.groups = append(p.groups, planned)
	return nil
}

// size divides the budget into buffers.
func (p *sweepPlan) size(budget int64, workers int) error {
	least, total := p.store.space.unit, int64(0)
	for i, g := range p.groups {
		smallest := p.memory(g, min(g.step, g.elements))
		if smallest > budget {
			return fmt.Errorf("%w: the smallest tile of group %d takes %d bytes, and the budget is %d", ErrBudget, i, smallest, budget)
		}
		least, total = max(least, smallest), total+p.memory(g, g.elements)
	}
	share := min(budget, total) / int64(workers+spareBuffers)
	p.bufferSize = max(extent.RoundDown(min(share, maxSweepBuffer), p.store.space.unit), least)
	useful := max(maxReadAhead/p.bufferSize, int64(workers+spareBuffers))
	p.buffers = int(max(min(budget/p.bufferSize, useful), 1))
	return nil
}

// makeRoom grows the file by what the sweep takes beyond what it frees, so
// that a lack of space shows before anything is changed.
func (p *sweepPlan) makeRoom() error {
	sp := &p.store.space
	var all, whole int64 // whole counts full chunks, which do not fit in small holes
	for m := range p.members() {
		if m.next == nil {
			continue
		}
		all, whole = all+p.store.padded(m.old.Size), whole+extent.RoundDown(m.old.Size, chunkSize)
		if m.old.refs == 1 {
			for _, r := range runs(m.old.Chunks, m.old.Size, sp.unit) {
				all, whole = all-p.store.padded(r.n), whole-extent.RoundDown(r.n, chunkSize)
			}
		}
	}
	for _, n := range sp.free.All() {
		if whole <= 0 {
			break
		}
		whole -= extent.RoundDown(n, chunkSize)
	}
	return sp.ensure(max(all, sp.free.Total()+whole))
}

// placeTiles finds room for the new chunks of tiles. It first frees the old
// ones that only the current set and the sweep refer to.
func (s *Store) placeTiles(p *sweepPlan, tiles []tile) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.intact(); err != nil {
		return err
	}
	for _, placing := range []bool{false, true} {
		for _, t := range tiles {
			g := p.groups[t.group]
			for _, m := range g.members[:g.updated] {
				off, n := m.bytes(t.offset), m.bytes(t.len)
				if !placing && m.old.refs == 2 {
					s.space.releaseChunks(m.old.chunksAt(off, n), n)
				} else if placing {
					if err := s.space.place(m.next.chunksAt(off, n), n); err != nil {
						return tensorError{m.old.Name, err}
					}
				}
			}
		}
	}
	return nil
}

// endSweep switches to the new values, or marks the old ones as spoiled.
func (s *Store) endSweep(p *sweepPlan, complete bool) {
	defer s.end()
	s.mu.Lock()
	defer s.mu.Unlock()
	for m := range p.members() {
		switch {
		case m.next == nil:
		case complete:
			m.old.unusable = nil
			s.set(m.old.Name, m.next)
		default:
			m.old.unusable = ErrIncompleteSweep
			if !m.old.scratch {
				s.changes++
			}
		}
		if s.unpin([]*entry{m.old}); m.next != nil {
			s.unref(m.next)
		}
	}
	if p.updates {
		s.sweeping, s.incomplete = false, !complete
	}
}
