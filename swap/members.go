package swap

import (
	"context"
	"time"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/swap/internal/format"
)

// MaxMembers is the most files that a store can have.
const MaxMembers = format.MaxMembers

// A Member describes one of a store's files. It is a copy.
type Member struct {
	Number  int    // from 0; it stays the same for as long as the file is a member
	Path    string // as it was named or found
	Missing bool   // only with Options.AllowMissing

	FileSize int64
	// UsedBytes is the part of the file that holds tensors and the catalog. A view
	// has the figure of the store's last change before it was opened.
	UsedBytes int64
	// BytesRead and BytesWritten are this member's part of those in Stats.
	BytesRead, BytesWritten int64
	// ReadWait, WriteWait and SyncWait are for how long the store or its views, also
	// in the background, have waited for at least one such request of this member.
	ReadWait, WriteWait, SyncWait time.Duration

	Mode aio.Mode
	// Drive is the number of its device. Members with the same one share that
	// drive's speed, and are lost together.
	Drive uint64
	// Engine is the store's own engine for that drive, or nil with Options.Engine.
	// It is there for its figures, and the store closes it.
	Engine *aio.Engine
}

// Members describes the store's files. A store in one file has one.
func (s *Store) Members() (members []Member) {
	if s.file == nil {
		return nil
	}
	used := s.catalog.Used()
	for _, m := range s.file.Members() {
		members = append(members, Member{
			Number: m.Number, Path: m.Name, Missing: m.Missing, FileSize: m.Size, UsedBytes: used[m.Number],
			BytesRead: m.BytesRead, BytesWritten: m.BytesWritten, Mode: m.Mode, Drive: m.Drive,
			ReadWait: m.ReadWait, WriteWait: m.WriteWait, SyncWait: m.SyncWait, Engine: s.file.engines.byDrive[m.Drive],
		})
	}
	return members
}

// RemoveMember moves all that the member at path holds to the others, takes it out
// of the store and deletes its file. Snapshots stay, and it commits no change.
// After a kill the store is whole, with that member or without it.
//
// It fails with ErrFull if the others lack the room, with ErrLocked while a view
// has data in the member, and with ErrCorrupt if it meets damage. Then the member
// stays. It is refused during a sweep that updates. Commits wait for it, so
// progress must not commit.
func (s *Store) RemoveMember(ctx context.Context, path string, progress Progress) error {
	return s.call(ctx, "remove a member of", writing, func() error {
		if err := s.async.awaitPuts(ctx); err != nil {
			return err
		}
		return s.catalog.RemoveMember(ctx, path, &copier{store: s, ctx: ctx, count: counter{progress: progress}})
	})
}
