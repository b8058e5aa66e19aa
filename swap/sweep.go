package swap

import (
	"context"
	"errors"
	"fmt"
	"runtime/trace"
)

// A Group names tensors that a sweep walks side by side, such as the weights
// of a layer with their optimizer state and gradients. They must have the same
// number of elements; their dtypes and shapes may differ. A sweep only reads
// its groups, and keeps none after it returns.
type Group struct {
	Update []string // read, changed by the function and written back
	Read   []string // only read
	Write  []string // replaced without being read; they must exist, as from PutZeros

	// Scales, unless it is "", names one more tensor that is updated. It has an
	// entry for each block of BlockLen elements, as the scales of quantized state
	// do. The last block may be short. The tensor may have any dtype and shape, but
	// the size of an entry, in bytes, must be a power of two.
	Scales string
	// BlockLen, unless it is zero, makes tiles begin at multiples of it. One that
	// is not a power of two makes the smallest tile larger.
	BlockLen int
}

// A Tile is the same range of elements of each tensor of a group. Its memory
// is pinned and page-aligned, and belongs to the sweep's function only until
// that returns. Calls that run at once never share memory.
type Tile struct {
	Group  int   // the index of the group
	Offset int64 // of the first element
	Len    int   // in elements

	// Update, Read and Write hold the bytes, in the order of the group's names.
	// Those of Write start as zeros. pinmem.View gives them a type.
	Update, Read, Write [][]byte

	// Scales holds the entries of the tile's blocks, if the group has scales. It is
	// aligned for pinmem.View of an entry, but need not be pinned or page-aligned.
	Scales []byte
}

// SweepOptions are the settings of a sweep. The zero SweepOptions work.
type SweepOptions struct {
	// Budget caps the pinned memory, in bytes. The default is 256 MiB. The
	// smallest tile takes 64 KiB for the narrowest dtype of a group and as many
	// elements of the others, and three tiles are needed for overlap.
	Budget int64

	// Workers is how many calls of the function may run at once, up to 1024.
	// By default there is one, on the caller's goroutine, in order.
	Workers int

	// TileSize, unless it is zero, caps the bytes of a tile, down to the group's
	// smallest tile. Each worker then verifies a tile's checksums just before it
	// calls the function and computes the new ones just after, so a tile that fits
	// the CPU's cache is fetched from memory only once. Disk requests keep their
	// size. It suits a fast function with a worker for each core.
	TileSize int64

	// Times, if set, has this sweep's part of [Store.Times] added to it just before Sweep returns.
	Times *Times
}

const maxWorkers = 1024

// Sweep calls update for every tile of every group, and stores what it leaves
// in the tile's Update and Write memory. Later tiles are read and earlier ones
// written while it runs, so tensors of any size and number take only the budget.
// Where tiles begin and end depends on the options.
//
// Until Sweep returns, other calls cannot use the tensors that it replaces.
// Those calls fail with ErrSweeping, as do Commit, Rollback, Revert, Check,
// Compact and a second sweep that updates. A sweep that only reads has no such
// effect, and views are never affected.
//
// Values that a commit holds stay in the file beside the new ones, and others
// are overwritten. The sweep takes all its space before it starts.
//
// If the sweep fails, panics or is cancelled before its first write, nothing has
// changed. After that, the groups that it has begun to write are half updated.
// Reading their tensors then fails with ErrIncompleteSweep until Rollback, and
// so does Commit unless they are all scratch. A panic in update is passed on.
func (s *Store) Sweep(ctx context.Context, groups []Group, opts SweepOptions, update func(Tile) error) error {
	budget, err := checkBudget(opts.Budget)
	switch {
	case err != nil:
	case update == nil:
		err = errors.New("nil function")
	case opts.Workers < 0 || opts.Workers > maxWorkers:
		err = fmt.Errorf("%d workers; want 1 to %d, or 0 for one", opts.Workers, maxWorkers)
	case opts.TileSize < 0:
		err = fmt.Errorf("tile size of %d bytes is negative", opts.TileSize)
	}
	if err != nil {
		return s.wrap("sweep", err)
	}
	names := namesOf(groups)
	return s.call(ctx, "sweep", access(names.replaced > 0), func() error {
		ctx, task := trace.NewTask(ctx, "nvmeaio.sweep")
		defer task.End()
		opts.Budget, opts.Workers = budget, max(opts.Workers, 1)
		plan, err := s.planSweep(ctx, names, opts)
		if err != nil {
			return err
		}
		return runSweep(ctx, plan, update)
	})
}
