package swap

import (
	"context"
	"errors"
	"fmt"

	"github.com/nvmeaio/nvmeaio/internal/extent"
	"github.com/nvmeaio/nvmeaio/pinmem"
	"github.com/nvmeaio/nvmeaio/swap/internal/transfer"
)

const (
	// Larger buffers gain nothing, and make the first read and the last write,
	// which nothing overlaps, longer.
	maxSweepBuffer = 8 << 20
	// Buffers beyond one for each worker, so that the disk always has a queue.
	spareBuffers = 7
)

// A sweepMemory says how a budget is divided. Memory is pinned in slabs, and
// buffers are cut from those. The size of a slab does not depend on the size of the
// tensors, so that small and large sweeps can take turns with the same slabs.
type sweepMemory struct {
	slabSize, bufferSize int64
	buffers              int
	limited              bool // the sweep would use a larger budget
}

func (p *sweepPlan) divideBudget() error {
	block, budget, wanted := p.store.file.Block(), p.opts.Budget, int64(p.opts.Workers+spareBuffers)
	least, total := block, int64(0)
	for i := range p.groups {
		g := &p.groups[i]
		smallest := p.leastSize(g)
		if smallest > budget {
			return fmt.Errorf("%w: the smallest tile of group %d takes %d bytes, and the budget is %d", ErrBudget, i, smallest, budget)
		}
		least, total = max(least, smallest), total+p.size(g, g.elements)
	}
	budget = max(budget, block) // of a sweep without elements
	bufferFor := func(bytes int64) int64 {
		return max(extent.RoundDown(min(bytes/wanted, maxSweepBuffer), block), least)
	}
	m := &p.memory
	m.slabSize, m.bufferSize = bufferFor(budget), bufferFor(min(budget, total))
	// A small buffer's size depends on the groups, but little is lost at the end of a larger slab.
	slabs := ceilDiv(budget, maxSweepBuffer)
	if even := extent.RoundDown(budget/slabs, block); slabs == 1 || m.slabSize <= even/4 {
		m.slabSize = even
	}
	m.buffers = int(min(budget/m.slabSize*(m.slabSize/m.bufferSize), max(maxReadAhead/m.bufferSize, wanted)))
	m.limited = total > budget && (int64(m.buffers) < wanted || couldReadFurther(budget))
	return nil
}

// A loadRing lends the loads of a sweep, each with its buffer. Only one goroutine
// may call take and close.
type loadRing struct {
	sweepMemory
	budget *transfer.Budget
	free   chan *load

	slabs []*pinmem.Buffer
	uncut []byte // of the last slab
	made  int
}

func newLoadRing(p *sweepPlan) *loadRing {
	return &loadRing{
		sweepMemory: p.memory,
		budget:      p.store.transfers.Budget(transfer.ForSweep, p.opts.Budget, p.memory.slabSize),
		free:        make(chan *load, p.memory.buffers),
	}
}

// take returns a load that is not in use, and waits for one if the budget is spent.
func (r *loadRing) take(ctx context.Context) (*load, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if len(r.free) > 0 || r.made == r.buffers {
		select {
		case l := <-r.free:
			return l, nil
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	if int64(len(r.uncut)) < r.bufferSize {
		slab, err := r.budget.TryAlloc(r.slabSize, false) // buffers counts only what fits
		if err != nil {
			return nil, err
		}
		r.slabs, r.uncut = append(r.slabs, slab), slab.Bytes()
	}
	l := &load{buffer: r.uncut[:r.bufferSize:r.bufferSize]}
	r.uncut = r.uncut[r.bufferSize:]
	r.made++
	return l, nil
}

func (r *loadRing) giveBack(l *load) { r.free <- l }

// close leaves the slabs to the next sweep.
func (r *loadRing) close() (err error) {
	for _, slab := range r.slabs {
		err = errors.Join(err, r.budget.Free(slab))
	}
	r.budget.Close()
	return err
}
