package main

import (
	"context"
	"errors"
	"io"
	"strconv"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/half"
	"github.com/nvmeaio/nvmeaio/optim"
	"github.com/nvmeaio/nvmeaio/pinmem"
	"github.com/nvmeaio/nvmeaio/swap"
)

// offloaded is the trainer that keeps every tensor on disk.
type offloaded struct {
	options // prefetch, the gradients and the optimizer get a third of the budget each
	net     *network
	opt     *optim.Optimizer
	grads   *pinmem.Buffer         // for the gradients of a few blocks
	wide    [blockSize / 4]float32 // for the weights of one

	engine *aio.Engine
	store  *swap.Store // all that a resume needs, so that one commit covers it
	passes *swap.Store // what the passes read: store itself, or a copy of its weights

	split split // of this run's steps
}

// step is one step of training, from one commit to the next.
func (t *offloaded) step(ctx context.Context, step int) (float64, error) {
	// Forward: later weights are read while these are in use.
	for w, err := range t.passes.Prefetch(ctx, t.net.forwardOrder, t.budget/3) {
		if err != nil {
			return 0, err
		}
		t.net.forward(t.net.byName[w.Name], t.floats(w))
	}
	loss := t.net.loss()

	// Backward: whenever the gradients fill their buffer, they go to disk.
	var grads []swap.Tensor
	for w, err := range t.passes.Prefetch(ctx, t.net.backwardOrder, t.budget/3) {
		if err == nil && len(grads)*blockSize == len(t.grads.Bytes()) {
			grads, err = nil, t.opt.Accumulate(ctx, grads)
		}
		if err != nil {
			return 0, err
		}
		b := t.net.byName[w.Name]
		g := t.grads.Bytes()[len(grads)*blockSize:][:4*b.rows*b.cols]
		t.net.backward(b, t.floats(w), pinmem.View[float32](g))
		grads = append(grads, swap.Tensor{Info: b.info(swap.F32), Data: g})
	}

	// Update: one pass over weights and moments, with the gradients on disk and the rest.
	if result, err := t.opt.Step(ctx, grads, nil); err != nil {
		return 0, err
	} else if result.Skipped {
		return 0, errors.New("a gradient is not finite")
	}

	// Checkpoint: the new state and its step number last together or not at all.
	if err := t.store.SetMetadata("step", strconv.Itoa(step)); err != nil {
		return 0, err
	}
	return loss, t.commit(ctx, step)
}

func (b block) info(dtype swap.DType) swap.Info {
	return swap.Info{Name: b.name, DType: dtype, Shape: []int64{int64(b.rows), int64(b.cols)}}
}

// floats returns a block's weights as F32, until the next call.
func (t *offloaded) floats(w *swap.Loan) []float32 {
	if w.DType == swap.F32 {
		return pinmem.View[float32](w.Data)
	}
	return t.wide[:half.FromBF16(t.wide[:], pinmem.View[uint16](w.Data))]
}

func (t *offloaded) train(ctx context.Context, step int) (float64, error) {
	defer t.timeStep()()
	// First, so that a run with a lower --keep gets out of a full disk.
	err := t.prune(ctx, step-1)
	if err == nil && t.passes != t.store {
		// As in DeepSpeed, the passes get a copy of the optimizer's weights.
		err = t.eachBlock(ctx, func(w *swap.Loan) error {
			w.Scratch = true
			return t.passes.Put(ctx, swap.Tensor{Info: w.Info, Data: w.Data})
		})
	}
	if err != nil {
		return 0, err
	}
	return t.step(ctx, step)
}

func (t *offloaded) writeWeights(ctx context.Context, out io.Writer) error {
	return t.eachBlock(ctx, func(w *swap.Loan) error {
		_, err := out.Write(w.Data)
		return err
	})
}

func (t *offloaded) eachBlock(ctx context.Context, visit func(weights *swap.Loan) error) error {
	for w, err := range t.store.Prefetch(ctx, t.net.forwardOrder, t.budget/3) {
		if err == nil {
			err = visit(w)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
