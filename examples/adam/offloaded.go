package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"strconv"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/pinmem"
	"github.com/nvmeaio/nvmeaio/swap"
)

// offloaded is the trainer that keeps every tensor on disk.
type offloaded struct {
	net    *network
	groups []swap.Group // for each block: weights and moments, and the gradient
	budget int64        // prefetch, write-behind and the sweep get a third each
	keep   int          // steps to keep as snapshots

	engine *aio.Engine
	store  *swap.Store // all that a resume needs, so that one commit covers it
	params *swap.Store // what the passes read: store itself, or a copy of its weights
}

var floats = pinmem.View[float32]

// step is one step of training, from one commit to the next.
func (t *offloaded) step(ctx context.Context, step int) (float64, error) {
	net, budget := t.net, t.budget/3

	// Forward: later weights are read while these are in use.
	for w, err := range t.params.Prefetch(ctx, net.forwardOrder, budget) {
		if err != nil {
			return 0, err
		}
		net.forward(net.byName[w.Name], floats(w.Data))
	}
	loss := net.loss()

	// Backward: each gradient is written while the next one is computed.
	grads := t.store.WriteBehind(ctx, budget)
	defer grads.Close()
	for w, err := range t.params.Prefetch(ctx, net.backwardOrder, budget) {
		if err != nil {
			return 0, err
		}
		g, err := grads.Alloc(swap.Info{Name: w.Name + ".grad", DType: swap.F32, Shape: w.Shape, Scratch: true})
		if err != nil {
			return 0, err
		}
		net.backward(net.byName[w.Name], floats(w.Data), floats(g.Data))
		if err := grads.Put(g); err != nil {
			return 0, err
		}
	}
	if err := grads.Close(); err != nil {
		return 0, err
	}

	// Update: weights, moments and gradients pass through memory in tiles.
	opts := swap.SweepOptions{Budget: budget, Workers: runtime.GOMAXPROCS(0)}
	err := t.store.Sweep(ctx, t.groups, opts, func(tile swap.Tile) error {
		w, m, v := floats(tile.Update[0]), floats(tile.Update[1]), floats(tile.Update[2])
		net.blocks[tile.Group].adam(step, w, m, v, floats(tile.Read[0]))
		return nil
	})
	if err != nil {
		return 0, err
	}

	// Checkpoint: the new state and its step number last together or not at all.
	if err := t.store.SetMetadata("step", strconv.Itoa(step)); err != nil {
		return 0, err
	}
	return loss, t.commit(ctx, step)
}

func (t *offloaded) train(ctx context.Context, step int) (float64, error) {
	// First, so that a run with a lower --keep gets out of a full disk.
	if err := t.prune(ctx, step-1); err != nil {
		return 0, err
	}
	if t.params != t.store {
		// As in DeepSpeed, the passes get a copy of the optimizer's master weights.
		for w, err := range t.store.Prefetch(ctx, t.net.forwardOrder, t.budget/3) {
			if err != nil {
				return 0, err
			}
			w.Scratch = true
			if err := t.params.Put(ctx, swap.Tensor{Info: w.Info, Data: w.Data}); err != nil {
				return 0, err
			}
		}
	}
	return t.step(ctx, step)
}

// resume returns the number of steps that the store has done. It fills an
// empty store with step 0.
func (t *offloaded) resume(ctx context.Context, params int64) (done int, err error) {
	for _, b := range t.net.blocks {
		t.groups = append(t.groups, swap.Group{
			Update: []string{b.name, b.name + ".exp_avg", b.name + ".exp_avg_sq"},
			Read:   []string{b.name + ".grad"},
		})
	}
	stored, want := t.store.Metadata(), strconv.FormatInt(params, 10)
	if len(stored) == 0 && t.store.Stats().Tensors == 0 {
		return 0, t.create(ctx, want)
	}
	if done, err = strconv.Atoi(stored["step"]); err != nil || done < 0 || stored["params"] == "" {
		return 0, errors.New("the store holds the data of another program; choose another store")
	}
	if stored["params"] != want {
		return 0, fmt.Errorf("the store was made with --params %s, not %s; use that, or another store", stored["params"], want)
	}
	return done, nil
}

func (t *offloaded) create(ctx context.Context, params string) error {
	weights := t.store.WriteBehind(ctx, t.budget/3)
	defer weights.Close()
	for i, b := range t.net.blocks {
		info := func(member int) swap.Info {
			return swap.Info{Name: t.groups[i].Update[member], DType: swap.F32, Shape: []int64{int64(b.rows), int64(b.cols)}}
		}
		w, err := weights.Alloc(info(0))
		if err != nil {
			return err
		}
		b.initialize(floats(w.Data))
		// The moments start as zeros, which take no memory and no writes.
		if err := errors.Join(weights.Put(w), t.store.PutZeros(ctx, info(1), info(2))); err != nil {
			return err
		}
	}
	if err := errors.Join(weights.Close(), t.store.SetMetadata("params", params), t.store.SetMetadata("step", "0")); err != nil {
		return err
	}
	return t.store.Commit(ctx)
}

func (t *offloaded) writeWeights(ctx context.Context, out io.Writer) error {
	for w, err := range t.store.Prefetch(ctx, t.net.forwardOrder, t.budget/3) {
		if err != nil {
			return err
		}
		if _, err := out.Write(w.Data); err != nil {
			return err
		}
	}
	return nil
}
