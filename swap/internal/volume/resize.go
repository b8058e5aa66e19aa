package volume

import (
	"context"
	"errors"
	"fmt"

	"github.com/nvmeaio/nvmeaio/internal/extent"
	"github.com/nvmeaio/nvmeaio/swap/internal/format"
)

// The file grows by a sixteenth of its size, within these bounds.
const minGrowth, maxGrowth = 1 << 20, 256 << 20

// WithGrowth calls try, and while that fails for lack of free space, grows the
// file and calls it again. Each round makes the file longer, so the disk or
// MaxSize bounds their number.
func (v *Volume) WithGrowth(ctx context.Context, try func() error) error {
	for {
		err := try()
		short, ok := errors.AsType[shortage](err)
		if !ok {
			return err
		}
		if err := v.grow(ctx, short); err != nil {
			return err
		}
	}
}

func (v *Volume) grow(ctx context.Context, short shortage) error {
	if err := v.resizing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer v.resizing.Release(1)
	size := v.Size()
	if size != short.size {
		return nil // another call got there first
	}
	room := extent.RoundDown(v.options.MaxSize-size, v.block)
	if short.bytes > room {
		return fmt.Errorf("%w, and its size is capped at %d", short, v.options.MaxSize)
	}
	if err := v.Writable(); err != nil {
		return err
	}
	step := extent.RoundUp(min(max(size/16, minGrowth), maxGrowth), v.block)
	if step = min(step, room); step > short.bytes && v.extend(size, step) == nil {
		return nil
	}
	if err := v.extend(size, short.bytes); err != nil {
		return markFull(fmt.Errorf("it needs %d more bytes: %w", short.bytes, err))
	}
	return nil
}

func (v *Volume) extend(size, n int64) error {
	err := v.disk.Allocate(size, n)
	if errors.Is(err, errors.ErrUnsupported) {
		err = v.disk.Truncate(size + n)
	} else if err != nil {
		_ = v.truncate(size) // gives back what the failed call did reserve
	}
	if err != nil {
		return err
	}
	v.length.Store(size + n)
	v.space.mu.Lock()
	defer v.space.mu.Unlock()
	v.space.free.Add(size, n)
	v.space.size += n
	return nil
}

// truncate tells Writable first, which would otherwise blame someone else.
func (v *Volume) truncate(size int64) error {
	v.length.Store(min(size, v.length.Load()))
	v.trims.Add(1)
	return v.disk.Truncate(size)
}

// Trim gives the free end of the file back to the filesystem, as far as the
// reserve allows.
func (v *Volume) Trim(ctx context.Context) error {
	if err := v.resizing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer v.resizing.Release(1)
	sp := &v.space
	sp.mu.Lock()
	sp.size -= min(sp.free.Tail(sp.size), max(sp.free.Total()-sp.reserved, 0))
	sp.free.Cut(sp.size)
	size := sp.size
	sp.mu.Unlock()
	v.durable.Store(size)
	return v.truncate(size)
}

// DropGrowth gives back what the file grew by since root was written or found.
// Nothing may be placed afterwards.
func (v *Volume) DropGrowth(root format.Superblock) error {
	size := v.durable.Load()
	// After a failed commit, the disk may hold the one that needs the room. And a
	// file that someone has replaced is no longer ours to cut.
	if v.options.ReadOnly || v.options.Temporary || v.Size() <= size || v.Unchanged(root) != nil {
		return nil
	}
	return v.truncate(size)
}
