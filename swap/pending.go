package swap

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
)

// maxAsync bounds the asynchronous calls that run at once in one store.
const maxAsync = 64

// A Pending is the outcome of an asynchronous call, which owns the caller's
// memory until Wait returns or Done is closed. It is safe for concurrent use.
//
// A store runs 64 such calls at once. A further one waits for room before it
// returns, and a GetAsync also waits for earlier puts of the same names.
type Pending struct {
	done  chan struct{}
	err   error
	store *Store // only for a put, whose failure must not go unseen
}

// Done returns a channel that is closed when the call has ended.
func (p *Pending) Done() <-chan struct{} { return p.done }

// Wait waits for the call and returns its error. It can be called again.
func (p *Pending) Wait() error {
	if p == nil || p.done == nil {
		return errors.New("swap: Pending was not returned by a Store")
	}
	<-p.done
	if s := p.store; s != nil && p.err != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.puts, p)
	}
	return p.err
}

func (p *Pending) finish(err error) {
	p.err = err
	close(p.done)
}

func (s *Store) takeAsyncSlot(ctx context.Context) error {
	if s.asyncSlots == nil {
		return s.usable()
	}
	return acquire(ctx, s.asyncSlots)
}

// acquire takes one of the places in slots.
func acquire(ctx context.Context, slots chan<- struct{}) error {
	select {
	case slots <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// putAsync starts a put, or records that it failed with err.
func (s *Store) putAsync(ctx context.Context, sources []source, err error) *Pending {
	p := &Pending{done: make(chan struct{}), store: s}
	var u *update
	if err == nil {
		if err = s.takeAsyncSlot(ctx); err == nil {
			if u, err = s.beginPut(sources, nil, p); err != nil {
				<-s.asyncSlots
			}
		}
	}
	if err != nil {
		s.finishPut(p, nil, err)
		return p
	}
	go func() {
		defer s.end()
		err := u.run(ctx)
		// Also after a failure, or a later put could pass an earlier one.
		_ = awaitAll(context.Background(), u.after)
		<-s.asyncSlots
		s.finishPut(p, u.entries, err)
	}()
	return p
}

func (s *Store) finishPut(p *Pending, entries []*entry, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, e := range entries {
		if s.latestPut[e.Name] == p {
			delete(s.latestPut, e.Name)
		}
	}
	if err == nil {
		delete(s.puts, p)
	} else if s.puts != nil {
		s.puts[p] = struct{}{}
	}
	p.finish(s.wrap("put", err))
}

// reportFailedPuts returns the failures that nobody has seen, which then count
// as seen. It needs the store's mutex.
func (s *Store) reportFailedPuts() error {
	var one error
	count := 0
	for p := range s.puts {
		if p.err != nil {
			one = p.err
			count++
			delete(s.puts, p)
		}
	}
	switch count {
	case 0:
		return nil
	case 1:
		return fmt.Errorf("an asynchronous put failed: %w", one)
	}
	return fmt.Errorf("%d asynchronous puts failed, among them: %w", count, one)
}

// awaitPuts waits for all asynchronous puts that are running now.
func (s *Store) awaitPuts(ctx context.Context) error { return s.awaitPutsOf(ctx, nil) }

// awaitPutsOf waits for those that include one of names, or for all if names is nil.
func (s *Store) awaitPutsOf(ctx context.Context, names []string) error {
	var puts []*Pending
	s.mu.Lock()
	if names == nil {
		puts = slices.Collect(maps.Keys(s.puts))
	}
	for _, name := range names {
		if p := s.latestPut[name]; p != nil {
			puts = append(puts, p)
		}
	}
	s.mu.Unlock()
	return awaitAll(ctx, puts)
}

// lockAfterPut waits for the asynchronous puts of name, then locks the store.
func (s *Store) lockAfterPut(name string) {
	_ = s.awaitPutsOf(context.Background(), []string{name}) // only a context could fail it
	s.mu.Lock()
}

func awaitAll(ctx context.Context, puts []*Pending) error {
	for _, p := range puts {
		select {
		case <-p.done:
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}
