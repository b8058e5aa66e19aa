package swap

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"time"

	"github.com/nvmeaio/nvmeaio/internal/tensor"
	"github.com/nvmeaio/nvmeaio/swap/internal/catalog"
	"github.com/nvmeaio/nvmeaio/swap/internal/volume"
)

// SnapshotInfo describes a snapshot. It is a copy.
type SnapshotInfo struct {
	Name       string
	Generation uint64    // of its commit
	Time       time.Time // when that was made
}

// CommitAs is Commit, and keeps that commit as a snapshot until DeleteSnapshot.
// A snapshot copies nothing: it shares all that later commits do not change.
//
// The name is 1 to 4096 bytes of UTF-8. One that is taken matches fs.ErrExist,
// and then nothing is committed. A snapshot needs a little room for later commits,
// so on a full store CommitAs can fail where Commit would not.
func (s *Store) CommitAs(ctx context.Context, name string) error {
	return s.call(ctx, "commit", writing, func() error {
		if err := tensor.CheckSnapshotName(name); err != nil {
			return fmt.Errorf("snapshot %w: %w", err, fs.ErrInvalid)
		}
		return s.commit(ctx, name)
	})
}

// Snapshots lists the snapshots, oldest first. A view lists those that the store
// had when the view was opened.
func (s *Store) Snapshots() (list []SnapshotInfo) {
	if s.file == nil {
		return nil
	}
	for _, snapshot := range s.catalog.Snapshots() {
		list = append(list, SnapshotInfo{snapshot.Name, snapshot.Generation, time.Unix(0, snapshot.Time)})
	}
	return list
}

// Revert makes a snapshot's contents the last commit, durably and without
// copying data. Like Rollback it drops all changes, and is refused during a
// sweep that updates. All snapshots stay, later ones too.
func (s *Store) Revert(ctx context.Context, name string) error {
	return s.dropChanges(ctx, "revert", func() error {
		return s.timeAsCommit(ctx, func() error { return s.catalog.Revert(ctx, name) })
	})
}

// DeleteSnapshot removes a snapshot, durably, and frees the space that only it
// held. It commits nothing else, and works on a full store. Views of the
// snapshot keep their bytes.
func (s *Store) DeleteSnapshot(ctx context.Context, name string) error {
	return s.call(ctx, "delete a snapshot of", writing, func() error {
		return s.timeAsCommit(ctx, func() error { return s.catalog.DeleteSnapshot(ctx, name) })
	})
}

// Snapshot returns a read-only view of the named snapshot, or of the last commit
// for "". Every call that only reads works on it, also during a sweep of s.
//
// The view keeps its bytes whatever a writer does next, even if the snapshot is
// deleted or s is closed. So their space is not reused until the view is closed.
// Called on a view, "" gives another view of the same commit.
//
// If a commit is just being made durable, Snapshot waits for it, and fails with
// ErrLocked if that takes more than a minute.
func (s *Store) Snapshot(name string) (view *Store, _ error) {
	err := s.call(context.Background(), "view", reading, func() error {
		c, err := s.catalog.View(name)
		if err == nil {
			view = newStore(s.file, c, true)
		}
		return err
	})
	return view, err
}

// OpenSnapshot is Snapshot for the store at path, from any process on the
// machine, also while a writer has the store open. It needs only permission to
// read, never changes the file and never holds a writer up. It refuses
// opts.Temporary, and finds the other members of a store as Open does.
//
// A store of format 1 is the exception: there a view and a writer lock each
// other out, with ErrLocked.
func OpenSnapshot(path, name string, opts Options) (*Store, error) {
	opts.FindMembers = true
	return OpenStripedSnapshot([]string{path}, name, opts)
}

// OpenStripedSnapshot is OpenSnapshot for members that are named as for OpenStriped.
// It adds none.
func OpenStripedSnapshot(paths []string, name string, opts Options) (view *Store, err error) {
	if opts.Temporary {
		return nil, newError("open", strings.Join(paths, ", "), errors.New("a temporary store has no path to open it by; use Store.Snapshot"))
	}
	opts.ReadOnly = true
	o := opening{paths: paths, options: opts, isView: true, load: func(vol *volume.Volume) (*catalog.Catalog, error) {
		return catalog.OpenView(vol, name)
	}}
	// A writer may add or remove a member between the reads of one attempt.
	const attempts = 3
	for range attempts {
		view, err = o.run()
		if !errors.Is(err, volume.ErrMembersChanged) && !errors.Is(err, ErrMissingMember) {
			break
		}
	}
	return view, err
}
