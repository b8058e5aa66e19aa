package optim

import (
	"context"

	"github.com/nvmeaio/nvmeaio/optim/internal/kernel"
	"github.com/nvmeaio/nvmeaio/pinmem"
	"github.com/nvmeaio/nvmeaio/swap"
)

// Accumulate adds gradients to F32 sums in the store, which the next Step uses
// and deletes. The gradients are as for Step, and can be those of a few layers
// at a time. Their memory is free again when Accumulate returns.
//
// The sums are state like the rest: Commit keeps them, and Rollback drops what was
// added since. Bad arguments change nothing. Any other failure leaves the store
// as a failed sweep does.
func (o *Optimizer) Accumulate(ctx context.Context, grads []swap.Tensor) error {
	return o.timedCall(ctx, "accumulate", func(ctx context.Context) error {
		args, err := o.argumentsOf(grads, nil, false)
		if err != nil {
			return err
		}
		defer args.leases.Release()
		return o.accumulate(ctx, args)
	})
}

func (o *Optimizer) accumulate(ctx context.Context, args *arguments) error {
	var missing []swap.Info
	var least int64
	groups := make([]swap.Group, len(args.jobs))
	for i, j := range args.jobs {
		if err := o.checkUnchanged(j.param); err != nil {
			return err
		}
		if found, err := o.has(j.gradSum); err != nil {
			return err
		} else if !found {
			missing = append(missing, j.gradSum)
		}
		// The budget must do for the step too, or the sums could not be used.
		least, groups[i].Update = max(least, o.leastBudget(j.param, true)), []string{j.gradSum.Name}
	}
	pool, err := o.newPool(ctx, least, args.staged)
	if err != nil {
		return err
	}
	defer pool.close()
	// After a Rollback to before New, a commit would keep sums that no record explains.
	if found, _ := o.has(o.record.info()); !found {
		if err := o.prepare(ctx); err != nil {
			return err
		}
	}
	return o.withZeros(ctx, missing, func() error {
		return pool.sweep(ctx, o.store, groups, func(w *worker, t swap.Tile) error {
			j, sum := args.jobs[t.Group], pinmem.View[float32](t.Update[0])
			for start, end := range ranges(t.Len, w.pieceLen) {
				grad, err := j.grad.read(t.Offset+int64(start), end-start, w)
				if err != nil {
					return j.failed(err)
				}
				for from, to := range ranges(end-start, stripLen) {
					w.gradient(grad, sum[start:], from, to)
				}
			}
			return nil
		})
	})
}

// gradient returns a strip of the whole gradient, where grad is absent or sum is empty
// if there is no such part. With both, it adds grad to sum.
func (w *worker) gradient(grad floats, sum []float32, from, to int) []float32 {
	if len(sum) == 0 {
		return grad.load(w.grad, from, to)
	}
	if grad.present() {
		kernel.Add(sum[from:to], grad.load(w.grad, from, to))
	}
	return sum[from:to]
}
