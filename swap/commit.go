package swap

import (
	"context"

	"github.com/nvmeaio/nvmeaio/swap/internal/transfer"
)

// Commit makes the current tensors and metadata the state that the next Open
// finds, all of it or none, and returns once that is durable. It copies no
// tensor data and writes only the part of the catalog that has changed. Other
// calls go on meanwhile.
//
// It first waits for earlier asynchronous puts. If one of them failed and
// nobody has seen that through Wait, Commit reports it and commits nothing.
// It is refused during a sweep that updates, and after one that failed. It fails
// if someone has removed, replaced or truncated the store's file.
//
// If the disk fails while the commit is being made durable, the store refuses
// all writes until it is reopened, and then has the old commit or the new one.
func (s *Store) Commit(ctx context.Context) error {
	return s.call(ctx, "commit", writing, func() error { return s.commit(ctx, "") })
}

func (s *Store) commit(ctx context.Context, snapshot string) error {
	if err := s.async.awaitPuts(ctx); err != nil {
		return err
	}
	if err := s.async.reportFailedPuts(); err != nil {
		return err
	}
	return s.timeAsCommit(ctx, func() error { return s.catalog.Commit(ctx, snapshot) })
}

// timeAsCommit runs a change of the roots, and adds its time to Times.Commits.
func (s *Store) timeAsCommit(ctx context.Context, change func() error) (err error) {
	s.times.Measure(ctx, transfer.Commit, func() { err = change() })
	return err
}

// Rollback returns the store to its last commit, as reopening would: it drops
// all later changes and all scratch tensors. It first waits for asynchronous
// puts, and forgets their failures. It is refused during a sweep that updates.
func (s *Store) Rollback() error {
	return s.dropChanges(context.Background(), "roll back", func() error { return s.catalog.Rollback() })
}

// dropChanges runs a call that replaces the contents.
func (s *Store) dropChanges(ctx context.Context, op string, replace func() error) error {
	return s.call(ctx, op, writing, func() error {
		err := s.async.awaitPuts(ctx)
		if err == nil {
			err = replace()
		}
		if err == nil {
			_ = s.async.reportFailedPuts() // they would have been dropped anyway
		}
		return err
	})
}
