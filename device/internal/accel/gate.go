package accel

import "sync"

// A gate counts the users of a thing, so that its end can wait for them.
type gate struct {
	mu     sync.Mutex
	closed bool
	users  sync.WaitGroup
}

// enter admits a user, who must call leave, unless the gate is closed.
func (g *gate) enter() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.closed {
		g.users.Add(1)
	}
	return !g.closed
}

func (g *gate) leave() { g.users.Done() }

// close refuses new users, waits for the others, and reports whether it was the first call.
func (g *gate) close() bool {
	g.mu.Lock()
	first := !g.closed
	g.closed = true
	g.mu.Unlock()
	g.users.Wait()
	return first
}
