package optim

import (
	"context"
	"time"

	"github.com/nvmeaio/nvmeaio/device"
	"github.com/nvmeaio/nvmeaio/internal/timing"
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
)

// A worker is the memory that one goroutine computes in.
type worker struct {
	weights, grad []float32 // a strip of each
	moments       moments
	squares       exactSum

	// The caller's memory is visited in pieces of pieceLen, a multiple of segmentLen.
	pieceLen                int
	gradStaging, outStaging []byte

	// Only if operands are staged: the time that it has worked, and has spent of that on copies with devices.
	busy, copying time.Duration
	ctx           context.Context // of the call, for the execution trace
}

// run does some of the worker's work.
func (w *worker) run(work func() error) error {
	if len(w.gradStaging) == 0 {
		return work()
	}
	began := timing.Now()
	defer func() { w.busy += timing.Now() - began }()
	return work()
}

// copyOn makes a copy to or from a device, and counts its time.
func (w *worker) copyOn(m device.Memory, move func(device.Memory, []byte, int64) error, p []byte, off int64) (err error) {
	measure(w.ctx, "nvmeaio.deviceCopy", &w.copying, func() { err = move(m, p, off) })
	return err
}

// A pool is the workers of one call, with the budget that they leave to its sweeps.
type pool struct {
	workers []*worker
	idle    chan *worker
	staging *pinmem.Buffer // nil if no operand is staged
	options swap.SweepOptions

	spent    *Times        // the optimizer's
	swept    swap.Times    // by the pool's sweeps
	computed time.Duration // outside of them
	sweeping bool
}

// newPool leaves at least sweepBytes of the budget to sweeps. The pool must be closed.
func (o *Optimizer) newPool(ctx context.Context, sweepBytes int64, staged bool) (_ *pool, err error) {
	const segmentStaging = segmentLen * stagingPerElement
	least := sweepBytes
	if staged {
		least += segmentStaging
	}
	if err := o.checkBudget(least); err != nil {
		return nil, err
	}
	budget := max(o.pinnable, least)
	// Staging keeps its share of the budget also when it is not needed, because
	// the store holds on to a sweep's memory for the next call.
	segments := min(budget/4, budget-sweepBytes, int64(o.config.Workers)*mostPieceLen*stagingPerElement) / segmentStaging
	p, count, pieceLen := &pool{spent: &o.spent}, o.config.Workers, mostPieceLen
	p.options.TileSize, p.options.Times = cachedTileSize, &p.swept
	var staging []byte
	if staged {
		segments = max(segments, 1)
		count = min(count, int(segments))
		pieceLen = int(segments) / count * segmentLen
		if p.staging, err = pinmem.Alloc(count * pieceLen * stagingPerElement); err != nil {
			return nil, err
		}
		staging, p.options.TileSize = p.staging.Bytes(), stagedTileSize
	}
	p.idle, p.options.Workers, p.options.Budget = make(chan *worker, count), count, budget-segments*segmentStaging
	share := len(staging) / count / 2
	for i := range count {
		strips := make([]float32, 4*stripLen)
		strip := func(i int) []float32 { return strips[i*stripLen : (i+1)*stripLen] }
		w := &worker{
			ctx: ctx, weights: strip(0), grad: strip(1), moments: moments{strip(2), strip(3)},
			pieceLen: pieceLen, gradStaging: staging[2*i*share:][:share], outStaging: staging[(2*i+1)*share:][:share],
		}
		p.workers = append(p.workers, w)
		p.idle <- w
	}
	return p, nil
}

// close frees the pool's memory, and adds up where its time went.
func (p *pool) close() {
	var busy, copying time.Duration
	for _, w := range p.workers {
		busy, copying = busy+w.busy, copying+w.copying
	}
	// The caller has waited this long for the workers. It is divided as they have spent their time.
	working := p.swept.Function + p.computed
	copies := time.Duration(float64(working) * float64(copying) / float64(max(busy, 1)))
	p.spent.ReadWait += p.swept.ReadWait
	p.spent.WriteWait += p.swept.WriteWait
	p.spent.BudgetWait += p.swept.BudgetWait
	p.spent.Checksums += p.swept.Checksums
	p.spent.DeviceCopies += copies
	p.spent.Arithmetic += working - copies
	if p.staging != nil {
		_ = p.staging.Free() // every copy has returned
	}
}

// compute runs arithmetic. Inside a sweep, the sweep counts its time.
func (p *pool) compute(ctx context.Context, region string, do func()) {
	sum := &p.computed
	if p.sweeping {
		sum = new(time.Duration)
	}
	measure(ctx, region, sum, do)
}

// sweep is Store.Sweep with a worker for each call of visit.
func (p *pool) sweep(ctx context.Context, store *swap.Store, groups []swap.Group, visit func(*worker, swap.Tile) error) error {
	return p.sweepWhen(ctx, store, groups, nil, visit)
}

// sweepWhen also calls ready, unless that is nil, before each tile takes its worker.
func (p *pool) sweepWhen(ctx context.Context, store *swap.Store, groups []swap.Group, ready func() error, visit func(*worker, swap.Tile) error) error {
	if len(groups) == 0 {
		return nil
	}
	p.sweeping = true
	defer func() { p.sweeping = false }()
	return store.Sweep(ctx, groups, p.options, func(t swap.Tile) error {
		if ready != nil {
			if err := ready(); err != nil {
				return err
			}
		}
		w := <-p.idle
		defer func() { p.idle <- w }()
		return w.run(func() error { return visit(w, t) })
	})
}
