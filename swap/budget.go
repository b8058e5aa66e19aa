package swap

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/nvmeaio/nvmeaio/internal/extent"
	"github.com/nvmeaio/nvmeaio/pinmem"
)

const (
	defaultBudget = 256 << 20
	// Reading further ahead than this makes no disk faster, so a larger budget
	// is used only for tensors or tiles that need it.
	maxReadAhead = 256 << 20
)

// ErrBudget means that a pipeline's memory budget is too small for its work.
var ErrBudget = errors.New("memory budget is too small")

func checkBudget(budget int64) (int64, error) {
	if budget < 0 {
		return 0, fmt.Errorf("budget of %d bytes is negative", budget)
	}
	return cmp.Or(budget, defaultBudget), nil
}

// padded returns the memory that n bytes take in a pipeline's buffer.
func (s *Store) padded(n int64) int64 { return extent.RoundUp(n, s.space.unit) }

// A budgetPool is the pinned memory of one pipeline.
type budgetPool struct {
	*pinmem.Pool
	budget int64
}

// alloc is for a caller who has counted n bytes against the budget itself.
func (p budgetPool) alloc(n int64) (*pinmem.Buffer, error) {
	b, err := p.TryGet(int(n))
	if b == nil && err == nil {
		err = fmt.Errorf("%w: buffers that should have been given back are still in use", ErrBudget)
	}
	return b, err
}

// A poolCache keeps the pools of finished pipelines, because a training loop
// asks for the same budgets in every step and pinning memory is slow. The zero
// poolCache is ready for use.
type poolCache struct {
	mu     sync.Mutex
	idle   []budgetPool
	closed bool
}

// take returns a pool for budget. A new pool replaces the idle ones, so the
// cache never holds more than was once in use at the same time.
func (c *poolCache) take(budget int64) budgetPool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if i := slices.IndexFunc(c.idle, func(p budgetPool) bool { return p.budget == budget }); i >= 0 {
		p := c.idle[i]
		c.idle = slices.Delete(c.idle, i, i+1)
		return p
	}
	c.drop()
	return budgetPool{pinmem.NewPool(budget), budget}
}

// give takes back a pool that has nothing lent out.
func (c *poolCache) give(p budgetPool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.idle = append(c.idle, p); c.closed {
		c.drop()
	}
}

func (c *poolCache) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	c.drop()
}

func (c *poolCache) drop() {
	for _, p := range c.idle {
		_ = p.Close() // unmapping our own mappings does not fail
	}
	c.idle = nil
}
