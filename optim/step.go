package optim

import (
	"cmp"
	"context"
	"slices"

	"github.com/nvmeaio/nvmeaio/pinmem"
	"github.com/nvmeaio/nvmeaio/swap"
)

// A Result describes a step. It is a copy.
type Result struct {
	Step     int64   // its number, from 1; if it was skipped, that of the step before
	GradNorm float64 // of all gradients, after unscaling and before clipping
	Skipped  bool    // a gradient had a NaN or an infinity

	LossScale float64 // for the gradients of the next step
}

// Step updates each parameter that has a gradient, in grads or from Accumulate,
// with the sum of both. It leaves the others alone, and each parameter counts its
// own steps. It fills out with the weights of the parameters that out names,
// updated or not, from their master copies where they have one. It does not commit.
// A call without any gradient counts as a step too, so read the weights of a
// resumed run with the store's GetBatch.
//
// The tensors have the names and shapes of parameters, and are F32, BF16 or F16,
// in host or device memory. Gradients must not change during the call. The memory
// of a tensor in out may be that of its own gradient, but must overlap nothing else.
//
// If a gradient has a NaN or an infinity, the step is skipped: it changes no weight
// or moment, and drops the accumulated gradients. That is no error, unless a
// dynamic loss scale can fall no further. Then the error matches ErrOverflow.
//
// Bad arguments change nothing. Any other failure leaves the store as a failed
// sweep does, and nothing of use in out.
func (o *Optimizer) Step(ctx context.Context, grads, out []swap.Tensor) (result Result, _ error) {
	err := o.call(ctx, "step", func() error {
		args, err := o.argumentsOf(grads, out, true)
		if err != nil {
			return err
		}
		defer args.leases.Release()
		result, err = o.step(ctx, args)
		return err
	})
	return result, err
}

func (o *Optimizer) step(ctx context.Context, args *arguments) (_ Result, err error) {
	var sums []string
	var least int64
	for _, j := range args.jobs {
		if j.hasSum, err = o.has(j.gradSum); err != nil {
			return Result{}, err
		} else if j.hasSum {
			sums = append(sums, j.gradSum.Name)
		}
		least = max(least, o.leastBudget(j.param, j.hasSum))
	}
	pool, err := o.newPool(least, args.staged)
	if err != nil {
		return Result{}, err
	}
	defer pool.close()
	before, err := o.load(ctx)
	if err != nil {
		return Result{}, err
	}
	factor, err := o.config.rateFactor(before[stepCounter] + 1)
	if err != nil {
		return Result{}, err
	}
	scaling, c := &o.config.LossScale, slices.Clone(before)
	norm, err := o.norm(ctx, pool, args.jobs, scaling.current(before))
	if err != nil {
		return Result{}, err
	}
	skipped := !isFinite(norm)
	overflowErr := scaling.advance(c, skipped)
	if !skipped {
		c[stepCounter]++
	}

	updates := make([]update, 0, len(args.jobs))
	gradScale := o.config.gradScale(norm, scaling.current(before))
	for _, j := range args.jobs {
		u := update{job: j, steps: j.hasGradient() && !skipped}
		if u.steps {
			c[j.counter]++
			if err := u.setRule(&o.config, c[j.counter], factor, gradScale); err != nil {
				return Result{}, j.failed(err)
			}
		}
		if u.steps || j.out.present() {
			updates = append(updates, u)
		}
	}
	if err := o.sweep(ctx, pool, updates, c, !slices.Equal(c, before)); err != nil {
		return Result{}, err
	}
	return Result{c[stepCounter], norm, skipped, scaling.current(c)}, cmp.Or(o.deleteAll(sums), overflowErr)
}

// sweep carries out the updates. The counters change in the same sweep, so that
// no failure can leave new weights with old step counts.
func (o *Optimizer) sweep(ctx context.Context, pool *pool, updates []update, c counters, countersChanged bool) error {
	groups := make([]swap.Group, len(updates), len(updates)+1)
	for i := range updates {
		groups[i] = updates[i].group()
	}
	if countersChanged {
		groups = append(groups, swap.Group{Write: []string{o.record.countersInfo().Name}})
	}
	return pool.sweep(ctx, o.store, groups, func(w *worker, t swap.Tile) error {
		if t.Group == len(updates) {
			copy(pinmem.View[int64](t.Write[0]), c[t.Offset:])
			return nil
		}
		u := &updates[t.Group]
		if err := u.visit(w, t); err != nil {
			return u.failed(err)
		}
		return nil
	})
}
