package optim

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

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
	err := o.timedCall(ctx, "step", func(ctx context.Context) error {
		args, err := o.argumentsOf(grads, out, true)
		if err != nil {
			return err
		}
		defer args.leases.Release()
		if result, err = o.takeStep(ctx, args); err == nil {
			o.countStep(result)
		}
		return err
	})
	return result, err
}

// A step is the work of one call of Step.
type step struct {
	*Optimizer
	pool       *pool
	jobs       []*job
	rateFactor float64

	before, after counters
	result        Result
	overflow      error // if the loss scale can fall no further
}

var errSkipped = errors.New("the step is skipped")

func (o *Optimizer) takeStep(ctx context.Context, args *arguments) (_ Result, err error) {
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
	s := &step{Optimizer: o, jobs: args.jobs}
	if s.pool, err = o.newPool(ctx, least, args.staged); err != nil {
		return Result{}, err
	}
	defer s.pool.close()
	todo, err := o.plan(ctx)
	if err != nil {
		return Result{}, err
	}
	s.before = todo.record.counters
	if s.rateFactor, err = o.config.rateFactor(s.before[stepCounter] + 1); err != nil {
		return Result{}, err
	}
	if err := o.carryOut(ctx, todo); err != nil {
		return Result{}, err
	}

	// The first tile waits for the norm, so that the disk reads ahead meanwhile. But
	// the norm comes first if it needs a sweep of its own, or calls the caller's hook.
	updates := s.updates(true)
	decide := sync.OnceValue(func() error { return s.decide(ctx, updates) })
	if len(sums) > 0 || o.config.SumOverRanks != nil {
		err = decide()
	}
	if err == nil {
		err = s.sweep(ctx, updates, true, decide)
	}
	if errors.Is(err, errSkipped) {
		err = s.sweep(ctx, s.updates(false), !slices.Equal(s.after, s.before), nil)
	}
	if err != nil {
		return Result{}, err
	}
	return s.result, cmp.Or(o.deleteAll(sums), s.overflow)
}

// updates returns the parts of the sweep of a step that is taken, or else skipped.
func (s *step) updates(taken bool) []update {
	updates := make([]update, 0, len(s.jobs))
	for _, j := range s.jobs {
		if steps := taken && j.hasGradient(); steps || j.out.present() {
			updates = append(updates, update{job: j, steps: steps})
		}
	}
	return updates
}

// decide works out all that depends on the norm: the result, the new counters and
// the rules of the updates. It returns errSkipped if they must not be applied.
func (s *step) decide(ctx context.Context, updates []update) error {
	scaling := &s.config.LossScale
	norm, err := s.norm(ctx, s.pool, s.jobs, scaling.current(s.before))
	if err != nil {
		return err
	}
	c, skipped := slices.Clone(s.before), !isFinite(norm)
	s.overflow = scaling.advance(c, skipped)
	if !skipped {
		c[stepCounter]++
	}
	s.after, s.result = c, Result{c[stepCounter], norm, skipped, scaling.current(c)}
	if skipped {
		return errSkipped
	}
	gradScale := s.config.gradScale(norm, scaling.current(s.before))
	for i := range updates {
		if u := &updates[i]; u.steps {
			c[u.counter]++
			if err := u.setRule(&s.config, c[u.counter], s.rateFactor, gradScale); err != nil {
				return u.failed(err)
			}
		}
	}
	return nil
}

// sweep carries out the updates, once ready allows. The counters change in the same
// sweep, so that no failure can leave new weights with old step counts.
func (s *step) sweep(ctx context.Context, updates []update, withCounters bool, ready func() error) error {
	groups := make([]swap.Group, len(updates), len(updates)+1)
	for i := range updates {
		groups[i] = updates[i].group()
	}
	if withCounters {
		groups = append(groups, swap.Group{Write: []string{s.record.countersInfo().Name}})
	}
	return s.pool.sweepWhen(ctx, s.store, groups, ready, func(w *worker, t swap.Tile) error {
		if t.Group == len(updates) {
			copy(pinmem.View[int64](t.Write[0]), s.after[t.Offset:])
			return nil
		}
		u := &updates[t.Group]
		if err := u.visit(w, t); err != nil {
			return u.failed(err)
		}
		return nil
	})
}
