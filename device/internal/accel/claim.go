package accel

import (
	"slices"
	"sync"

	"github.com/nvmeaio/nvmeaio/internal/pinned"
)

// hostMemory orders copies and the ends of registrations. A registration holds
// for the whole process, so a copy of any device may rely on it.
var hostMemory claims

// claims is a read-write lock on ranges of memory, so that a device that hangs
// holds up only those who need the same bytes.
type claims struct {
	mu   sync.Mutex
	held []*claim // oldest first, and waiting ones too
}

type claim struct {
	mem       []byte
	exclusive bool
	ended     chan struct{}
}

// take waits for the earlier claims that conflict.
func (cs *claims) take(mem []byte, exclusive bool) (release func()) {
	c := &claim{mem, exclusive, make(chan struct{})}
	var earlier []*claim
	cs.mu.Lock()
	for _, other := range cs.held {
		if (exclusive || other.exclusive) && pinned.Overlap(mem, other.mem) {
			earlier = append(earlier, other)
		}
	}
	cs.held = append(cs.held, c)
	cs.mu.Unlock()
	for _, other := range earlier {
		<-other.ended
	}
	return func() {
		cs.mu.Lock()
		defer cs.mu.Unlock()
		cs.held = slices.DeleteFunc(cs.held, func(other *claim) bool { return other == c })
		close(c.ended)
	}
}
