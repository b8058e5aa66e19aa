package optim

import (
	"context"
	"fmt"
	"slices"

	"github.com/nvmeaio/nvmeaio/internal/extent"
	"github.com/nvmeaio/nvmeaio/pinmem"
	"github.com/nvmeaio/nvmeaio/swap"
)

const (
	// A tile of this size stays in a core's cache from its checksums through the
	// arithmetic to its new checksums.
	cachedTileSize = 512 << 10
	// With operands on a device, long copies matter more than the cache.
	stagedTileSize = 4 << 20

	// A worker stages a piece of the gradient and one of the new weights, each in F32 at most.
	stagingPerElement = 2 * 4
	mostPieceLen      = 512 << 10

	chunkSize = 64 << 10 // the smallest tile of a sweep has this much of its narrowest tensor
)

// A worker is the memory that one goroutine computes in.
type worker struct {
	weights, grad []float32 // a strip of each
	moments       moments
	squares       exactSum

	// The caller's memory is visited in pieces of pieceLen, a multiple of segmentLen.
	pieceLen                int
	gradStaging, outStaging []byte
}

// A pool is the workers of one call, with the budget that they leave to its sweeps.
type pool struct {
	workers []*worker
	idle    chan *worker
	staging *pinmem.Buffer // nil if no operand is staged
	options swap.SweepOptions
}

// newPool leaves at least sweepBytes of the budget to sweeps. The pool must be closed.
func (o *Optimizer) newPool(sweepBytes int64, staged bool) (*pool, error) {
	const leastStaging = segmentLen * stagingPerElement
	count, pieceLen := o.config.Workers, mostPieceLen
	p := &pool{options: swap.SweepOptions{Budget: o.config.Budget, TileSize: cachedTileSize}}
	least := sweepBytes
	if staged {
		least += leastStaging
	}
	if err := o.checkBudget(least); err != nil {
		return nil, err
	}
	var staging []byte
	if staged {
		room := max(min(o.config.Budget/4, o.config.Budget-sweepBytes)/leastStaging, 1)
		count = int(min(int64(count), room))
		pieceLen = int(min(room/int64(count)*segmentLen, mostPieceLen))
		var err error
		if p.staging, err = pinmem.Alloc(count * pieceLen * stagingPerElement); err != nil {
			return nil, err
		}
		staging = p.staging.Bytes()
		p.options = swap.SweepOptions{Budget: o.config.Budget - int64(len(staging)), TileSize: stagedTileSize}
	}
	p.idle, p.options.Workers = make(chan *worker, count), count
	share := len(staging) / count / 2
	for i := range count {
		strips := make([]float32, 4*stripLen)
		strip := func(i int) []float32 { return strips[i*stripLen : (i+1)*stripLen] }
		w := &worker{
			weights: strip(0), grad: strip(1), moments: moments{strip(2), strip(3)},
			pieceLen: pieceLen, gradStaging: staging[2*i*share:][:share], outStaging: staging[(2*i+1)*share:][:share],
		}
		p.workers = append(p.workers, w)
		p.idle <- w
	}
	return p, nil
}

func (p *pool) close() {
	if p.staging != nil {
		_ = p.staging.Free() // every copy has returned
	}
}

// sweep is Store.Sweep with a worker for each call of visit.
func (p *pool) sweep(ctx context.Context, store *swap.Store, groups []swap.Group, visit func(*worker, swap.Tile) error) error {
	if len(groups) == 0 {
		return nil
	}
	return store.Sweep(ctx, groups, p.options, func(t swap.Tile) error {
		w := <-p.idle
		defer func() { p.idle <- w }()
		return visit(w, t)
	})
}

// leastBudget returns the memory of the smallest tile of a step of p.
func (o *Optimizer) leastBudget(p *param, withSum bool) (bytes int64) {
	widths := append(make([]int, 0, 5), width(p.DType))
	if p.hasMaster() {
		widths = append(widths, width(p.weights.DType))
	}
	if withSum {
		widths = append(widths, width(p.gradSum.DType))
	}
	for _, info := range p.moments.tensors {
		widths = append(widths, width(info.DType))
	}
	elements := min(p.elements, int64(chunkSize/slices.Min(widths)))
	for _, w := range widths {
		bytes += extent.RoundUp(elements*int64(w), o.block)
	}
	return max(bytes, chunkSize) // a tile of the counters
}

func (o *Optimizer) checkBudget(least int64) error {
	if o.config.Budget < least {
		return fmt.Errorf("%w: Config.Budget is %d bytes, and this needs at least %d", swap.ErrBudget, o.config.Budget, least)
	}
	return nil
}
