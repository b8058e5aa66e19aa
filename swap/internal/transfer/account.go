package transfer

import (
	"sync"
	"time"

	"github.com/nvmeaio/nvmeaio/aio"
)

// Pinning memory is slow, and a training loop asks for the same memory in every
// step. So a store keeps unused memory for a while: at first briefly, and then for
// twice the pause after which it was last wanted again.
const minIdle, maxIdle = time.Second, time.Minute

// A Purpose is a kind of pipeline. Each keeps its own memory between steps.
type Purpose int

// The purposes.
const (
	ForSweep Purpose = iota
	ForPrefetch
	ForWriteBehind
	purposes
)

// An account is all the pinned memory of one scheduler.
type account struct {
	engine       *aio.Engine
	scratchLimit int64
	releasing    sync.Mutex

	mu      sync.Mutex
	budgets int // that are open
	scratch *sharedPool
	idle    [purposes]*pool
	closed  bool

	timer     *time.Timer // runs while no budget is open
	keepFor   time.Duration
	idleSince time.Time
}

// Budget opens a budget of limit bytes. If all its buffers have one size, that
// is bufferSize, and else 0: buffers of another size would leave gaps in the
// memory of the last budget.
func (s *Scheduler) Budget(purpose Purpose, limit, bufferSize int64) *Budget {
	a := s.account
	a.mu.Lock()
	a.budgetOpened()
	p := a.idle[purpose]
	a.idle[purpose] = nil
	a.mu.Unlock()
	if p == nil || p.limit != limit || p.bufferSize != bufferSize {
		p.close()
		p = newPool(limit, bufferSize)
	}
	return newBudget(limit, p, func(b *Budget) {
		spare := p
		a.mu.Lock()
		if b.Used() == 0 && !a.closed {
			spare, a.idle[purpose] = a.idle[purpose], p
		}
		a.mu.Unlock()
		spare.close()
		a.budgetClosed()
	})
}

// scratchBudget opens a budget on the memory that all flows share.
func (a *account) scratchBudget(limit int64) *Budget {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.budgetOpened(); a.scratch == nil {
		a.scratch = joinScratch(a.engine, a.scratchLimit)
	}
	return newBudget(limit, a.scratch.pool, func(*Budget) { a.budgetClosed() })
}

// budgetOpened needs the mutex.
func (a *account) budgetOpened() {
	if a.budgets++; a.budgets > 1 {
		return
	}
	if pause := time.Since(a.idleSince); pause > maxIdle {
		a.keepFor = minIdle
	} else if pause >= a.keepFor {
		a.keepFor = min(2*pause, maxIdle)
	}
}

func (a *account) budgetClosed() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.budgets--; a.budgets > 0 || a.closed {
		return
	}
	if a.idleSince = time.Now(); a.timer == nil {
		a.timer = time.AfterFunc(a.keepFor, a.releaseIfIdle)
	}
	a.timer.Reset(a.keepFor)
}

func (a *account) releaseIfIdle() {
	// Held to the end, so that close returns only once the memory is gone.
	a.releasing.Lock()
	defer a.releasing.Unlock()
	a.mu.Lock()
	if a.budgets > 0 && !a.closed {
		a.mu.Unlock()
		return
	}
	idle, scratch := a.idle, a.scratch
	a.idle, a.scratch = [purposes]*pool{}, nil
	a.mu.Unlock()
	for _, p := range idle {
		p.close()
	}
	scratch.leave()
}

func (a *account) close() {
	a.mu.Lock()
	if a.closed = true; a.timer != nil {
		a.timer.Stop()
	}
	a.mu.Unlock()
	a.releaseIfIdle()
}

// A sharedPool is the scratch memory of all the busy stores of one engine.
type sharedPool struct {
	*pool
	engine *aio.Engine
	users  int
}

var (
	sharedMu    sync.Mutex
	sharedPools = make(map[*aio.Engine]*sharedPool)
)

func joinScratch(engine *aio.Engine, limit int64) *sharedPool {
	sharedMu.Lock()
	defer sharedMu.Unlock()
	p := sharedPools[engine]
	if p == nil {
		if p = (&sharedPool{pool: newPool(limit, 0), engine: engine}); engine != nil {
			sharedPools[engine] = p
		}
	}
	p.users++
	return p
}

// leave accepts a nil pool.
func (p *sharedPool) leave() {
	if p == nil {
		return
	}
	sharedMu.Lock()
	p.users--
	last := p.users == 0
	if last {
		delete(sharedPools, p.engine)
	}
	sharedMu.Unlock()
	if last {
		p.close()
	}
}
