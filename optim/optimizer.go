package optim

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/nvmeaio/nvmeaio/optim/internal/kernel"
	"github.com/nvmeaio/nvmeaio/swap"
)

var (
	// ErrState means that the store has optimizer state that New cannot take: that
	// of another algorithm or a later version, or tensors that do not fit together.
	ErrState = errors.New("the stored optimizer state does not fit")
	// ErrOverflow means that gradients overflow even at the least dynamic loss scale.
	ErrOverflow = errors.New("the gradients are not finite at the least loss scale")
)

// An Optimizer updates parameters in a store. It comes from New, and needs no Close.
//
// It keeps no state of its own, so it follows the store through Rollback and
// Revert. If those bring back state of another precision, the next Step converts
// it as New does. Commit between its calls, and not during one.
//
// It is safe for concurrent use: its calls take turns, so the functions of its
// Config must not call it. A store runs one updating sweep at a time, so optimizers
// that share a store must be called in turn, New included, or get swap.ErrSweeping.
// A call uses the caller's memory only until it returns.
type Optimizer struct {
	store    *swap.Store
	config   Config // with its defaults filled in
	params   []*param
	byName   map[string]*param
	block    int64 // what a sweep pads each tensor of a tile to
	pinnable int64 // the part of the budget that is left for pinned memory

	turn   *semaphore.Weighted
	record *record
	spent  Times // times, with what the running call has added

	mu    sync.Mutex
	stats Stats
	times Times
}

// New returns an optimizer for the named F32, BF16 or F16 tensors of store. It
// creates their state or resumes it, and does not commit. Moments of another
// precision are converted, and master copies are made or deleted as cfg says.
//
// Bad arguments change nothing. A missing parameter matches fs.ErrNotExist, a
// budget that is too small swap.ErrBudget, and state that New cannot take ErrState.
// After any other failure, New may have made some of its changes. Calling it again
// completes them, unless it has left the store as a failed sweep does.
func New(ctx context.Context, store *swap.Store, params []string, cfg Config) (*Optimizer, error) {
	o := &Optimizer{store: store, turn: semaphore.NewWeighted(1)}
	err := o.call(ctx, "new", func() (err error) {
		if o.config, err = cfg.withDefaults(); err != nil {
			return err
		}
		if err := o.setParams(params); err != nil {
			return err
		}
		o.block = max(int64(store.Stats().Mode.Alignment), 4096)
		var least int64
		for _, p := range o.params {
			least = max(least, o.leastBudget(p, false))
		}
		if err := o.checkBudget(least); err != nil {
			return err
		}
		o.pinnable = o.pinnableBudget()
		return o.prepare(ctx)
	})
	if err != nil {
		return nil, err
	}
	return o, nil
}

// call runs f in the optimizer's turn.
func (o *Optimizer) call(ctx context.Context, op string, f func() error) (err error) {
	switch {
	case ctx == nil:
		err = fmt.Errorf("nil context: %w", fs.ErrInvalid)
	case o == nil || o.turn == nil:
		err = fmt.Errorf("the Optimizer does not come from New: %w", fs.ErrInvalid)
	case o.store == nil:
		err = fmt.Errorf("nil store: %w", fs.ErrInvalid)
	default:
		if err = o.turn.Acquire(ctx, 1); err == nil {
			defer o.turn.Release(1)
			err = f()
		}
	}
	if err != nil {
		return fmt.Errorf("optim: %s: %w", op, err)
	}
	return nil
}

// State says how far training has come. It is a copy.
type State struct {
	Step      int64   // the steps taken, without the skipped ones
	LossScale float64 // for the gradients of the next step
}

// State reads the optimizer's progress from the store, as a resumed run needs it.
// It changes nothing.
func (o *Optimizer) State(ctx context.Context) (state State, _ error) {
	err := o.call(ctx, "state", func() error {
		todo, err := o.plan(ctx)
		if err == nil {
			c := todo.record.counters
			state = State{c[stepCounter], o.config.LossScale.current(c)}
		}
		return err
	})
	return state, err
}

// Kernel returns the instruction set of the arithmetic: "avx512", "avx2", "neon" or "go".
func Kernel() string { return kernel.Name() }
