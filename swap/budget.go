package swap

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"sync"

	"github.com/nvmeaio/nvmeaio/internal/extent"
	"github.com/nvmeaio/nvmeaio/internal/pinned"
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
	budget  int64
	size    int64     // of every buffer, or 0 if they vary
	regions regionSet // where a WriteBehind has lent from, which the next one will too
}

// A regionSet remembers mappings of pinned memory for as long as they exist.
type regionSet map[*pinned.Region]struct{}

// add notes the mapping of a live buffer.
func (rs regionSet) add(p []byte) {
	lease := pinned.Acquire(p)
	defer lease.Release()
	if _, known := rs[lease.Region]; !known {
		maps.DeleteFunc(rs, func(r *pinned.Region, _ struct{}) bool { return !r.Mapped() })
		rs[lease.Region] = struct{}{}
	}
}

func (rs regionSet) overlap(p []byte) bool {
	for r := range rs {
		if pinned.Overlap(r.Mem, p) && r.Mapped() {
			return true
		}
	}
	return false
}

// alloc is for a caller who has counted n bytes against the budget itself. If
// the gaps between lent buffers leave no room, it returns nil to a caller who
// can wait for one of those to come back. Any other gets memory of its own.
func (p budgetPool) alloc(n int64, canWait bool) (*pinmem.Buffer, error) {
	if b, err := p.TryGet(int(n)); b != nil || err != nil || canWait {
		return b, err
	}
	return pinmem.Alloc(int(n))
}

// A poolCache keeps the pool of the last pipeline of one kind, because a
// training loop asks for the same budget in every step and pinning memory is
// slow. The zero poolCache is ready for use.
type poolCache struct {
	mu     sync.Mutex
	idle   budgetPool
	closed bool
}

// take keeps a pool only for buffers of the same size: others would leave gaps
// in its mappings.
func (c *poolCache) take(budget, size int64) budgetPool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if p := c.idle; p.budget == budget && p.size == size {
		c.idle = budgetPool{}
		return p
	}
	c.drop()
	return budgetPool{pinmem.NewPool(budget), budget, size, regionSet{}}
}

// give takes back a pool that has nothing lent out.
func (c *poolCache) give(p budgetPool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.drop()
	if c.idle = p; c.closed {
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
	if c.idle.Pool != nil {
		_ = c.idle.Close() // unmapping our own mappings does not fail
	}
	c.idle = budgetPool{}
}

// pools are a store's caches.
type pools struct{ sweep, prefetch, writeBehind poolCache }

func (p *pools) close() {
	p.sweep.close()
	p.prefetch.close()
	p.writeBehind.close()
}
