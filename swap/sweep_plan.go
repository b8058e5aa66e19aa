package swap

import (
	"context"
	"fmt"

	"github.com/nvmeaio/nvmeaio/internal/tensor"
	"github.com/nvmeaio/nvmeaio/swap/internal/catalog"
	"github.com/nvmeaio/nvmeaio/swap/internal/format"
)

// A sweepPlan says how groups are cut into tiles, and holds their tensors.
type sweepPlan struct {
	store *Store
	opts  SweepOptions // with the defaults filled in
	old   *catalog.Hold
	claim *catalog.Sweep // nil if the sweep only reads

	groups []plannedGroup
	memory sweepMemory
}

type plannedGroup struct {
	operands []operand // in the order Update, Scales, Read, Write
	scales   *operand  // one of them, or nil
	blockLen int64
	elements int64

	step      int64 // tiles begin at multiples of this, where every operand but the scales has a chunk border
	scaleStep int64 // a multiple of step, where the scales have one too
	tileLen   int64 // the most elements of a tile
}

// An operand is one tensor of a group.
type operand struct {
	role      catalog.Role
	stream    int32 // see assignStreams
	old, next int   // its places among the old values and, unless it is only read, the new ones
	bits      int64 // of an element, or of an entry of scales
	blockLen  int64 // the elements that share an entry of scales; 0 for other operands
}

func (m *operand) bytes(elements int64) int64 {
	if m.blockLen > 0 {
		elements = ceilDiv(elements, m.blockLen)
	}
	return elements * m.bits / 8
}

func ceilDiv(a, b int64) int64 { return a/b + min(a%b, 1) }

// size returns what so many elements of a group take in a buffer.
func (p *sweepPlan) size(g *plannedGroup, elements int64) (n int64) {
	for i := range g.operands {
		n += p.store.padded(g.operands[i].bytes(elements))
	}
	return n
}

// sweptNames is the operands of all groups, one after another.
type sweptNames struct {
	names    []string
	roles    []catalog.Role
	operands []operand
	groups   []plannedGroup
	// replaced counts the tensors that get a new value.
	replaced int
}

func namesOf(groups []Group) *sweptNames {
	count := 0
	for _, g := range groups {
		count += len(g.Update) + min(len(g.Scales), 1) + len(g.Read) + len(g.Write)
	}
	n := &sweptNames{make([]string, 0, count), make([]catalog.Role, 0, count), make([]operand, 0, count), make([]plannedGroup, len(groups)), 0}
	add := func(role catalog.Role, names ...string) {
		for _, name := range names {
			n.operands = append(n.operands, operand{role: role, old: len(n.names), next: n.replaced})
			if n.names, n.roles = append(n.names, name), append(n.roles, role); role != catalog.Read {
				n.replaced++
			}
		}
	}
	for i, g := range groups {
		first := len(n.operands)
		if add(catalog.Update, g.Update...); g.Scales != "" {
			add(catalog.Update, g.Scales)
			n.groups[i].scales = &n.operands[len(n.operands)-1]
		}
		add(catalog.Read, g.Read...)
		add(catalog.Write, g.Write...)
		n.groups[i].operands, n.groups[i].blockLen = n.operands[first:], int64(g.BlockLen)
	}
	return n
}

// planSweep checks all that can be known beforehand, and takes the tensors and
// the space for their new values. Unless it fails, end must follow.
func (s *Store) planSweep(ctx context.Context, n *sweptNames, opts SweepOptions) (p *sweepPlan, err error) {
	if err := s.async.awaitPutsOf(ctx, n.names); err != nil {
		return nil, err
	}
	p = &sweepPlan{store: s, opts: opts, groups: n.groups}
	if n.replaced == 0 {
		p.old, err = s.catalog.Working.Read(n.names)
	} else if p.claim, err = s.catalog.Working.Claim(ctx, n.names, n.roles); err == nil {
		p.old = p.claim.Old
	}
	if err != nil {
		return nil, err
	}
	for i := 0; i < len(p.groups) && err == nil; i++ {
		err = p.measure(i)
	}
	if err == nil {
		err = p.divideBudget()
	}
	if err == nil && p.claim != nil {
		err = p.claim.Place(ctx, placementOrder(n.operands))
	}
	if err != nil {
		p.end(false, nil)
		return nil, err
	}
	return p, nil
}

// measure fills in the sizes of a group.
func (p *sweepPlan) measure(index int) error {
	g := &p.groups[index]
	var first *catalog.Entry
	for i := range g.operands {
		m, e := &g.operands[i], p.old.Entries[g.operands[i].old]
		if m == g.scales {
			continue
		}
		m.bits = int64(DType(e.DType).Bits())
		if elements := e.Size * 8 / m.bits; first == nil {
			first, g.elements = e, elements
		} else if elements != g.elements {
			return tensor.Failed(e.Name, fmt.Errorf("it has %d elements, but %.200q of group %d has %d", elements, first.Name, index, g.elements))
		}
		// Only the power of two in bits helps to reach a chunk border.
		g.step = max(g.step, format.ChunkSize*8/(m.bits&-m.bits))
	}
	if err := p.measureBlocks(index); err != nil {
		return err
	}
	if g.tileLen = g.elements; p.opts.TileSize > 0 && p.size(g, g.elements) > p.opts.TileSize {
		g.tileLen = max(p.opts.TileSize/p.size(g, g.step), 1) * g.step
	}
	p.assignStreams(g)
	return nil
}

// end switches to the new values. After a failure it keeps the old ones, and
// marks those of the spoiled groups.
func (p *sweepPlan) end(complete bool, spoiledGroups []bool) {
	if p.claim == nil {
		p.old.Release()
		return
	}
	spoiled := make(map[int]bool)
	for i := 0; i < len(spoiledGroups) && !complete; i++ {
		for _, m := range p.groups[i].operands {
			if spoiledGroups[i] && m.role != catalog.Read {
				spoiled[m.next] = true
			}
		}
	}
	p.claim.End(complete, func(i int) bool { return spoiled[i] })
}
