package optim

import (
	"fmt"

	"github.com/nvmeaio/nvmeaio/internal/extent"
	"github.com/nvmeaio/nvmeaio/swap"
)

// The smallest tile of a sweep has this many bytes of its narrowest tensor.
const chunkSize = 64 << 10

// smallestTile returns the least budget of a sweep over tensors with p's shape.
func (o *Optimizer) smallestTile(p *param, tensors []swap.Info) (bytes int64) {
	narrowest := width(swap.F32)
	for i := range tensors {
		narrowest = min(narrowest, width(tensors[i].DType))
	}
	elements := min(p.elements, int64(chunkSize/narrowest))
	for i := range tensors {
		bytes += extent.RoundUp(elements*int64(width(tensors[i].DType)), o.block)
	}
	return bytes
}

// appendSwept appends the tensors of a step of p that have p's shape.
func (p *param) appendSwept(tensors []swap.Info, withSum bool) []swap.Info {
	tensors = append(append(tensors, p.Info), p.moments.tensors...)
	if p.hasMaster() {
		tensors = append(tensors, p.weights)
	}
	if withSum {
		tensors = append(tensors, p.gradSum)
	}
	return tensors
}

// leastBudget returns what a step of p needs, with or without accumulated gradients.
func (o *Optimizer) leastBudget(p *param, withSum bool) int64 {
	tensors := p.appendSwept(make([]swap.Info, 0, 5), withSum)
	return max(o.smallestTile(p, tensors), chunkSize) // the counters have a tile too
}

func (o *Optimizer) checkBudget(least int64) error {
	if o.config.Budget < least {
		return fmt.Errorf("%w: Config.Budget is %d bytes, and this needs at least %d", swap.ErrBudget, o.config.Budget, least)
	}
	return nil
}

// The heap grows with the model: the store and a step keep an entry for each tensor
// and a checksum for each chunk, old and new, and the garbage collector doubles that.
const (
	heapPerTensor = 2560
	heapPerChunk  = 16
	// So much heap is allowed on top of the budget.
	freeHeap = 24 << 20
)

// pinnableBudget takes the heap of a large model out of the budget, so that the sum
// of both stays the same. It leaves a quarter, which keeps the disk busy.
func (o *Optimizer) pinnableBudget() int64 {
	var heap int64
	for _, p := range o.params {
		tensors := p.appendSwept(nil, true)
		if p.moments.scales.Name != "" {
			tensors = append(tensors, p.moments.scales)
		}
		for _, info := range tensors {
			heap += heapPerTensor + info.Size()/chunkSize*heapPerChunk
		}
	}
	return max(o.config.Budget-max(heap-freeHeap, 0), o.config.Budget/4)
}
