// Package volume is a store's file: its locks, its superblocks, its free space
// and its syncs. It knows nothing of tensors.
package volume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync/atomic"
	"syscall"

	"golang.org/x/sync/semaphore"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/internal/extent"
	"github.com/nvmeaio/nvmeaio/internal/pinned"
	"github.com/nvmeaio/nvmeaio/swap/internal/format"
)

var (
	// ErrLocked means that another user of the file is in the way.
	ErrLocked = errors.New("store is locked by another user of the file")
	// ErrFull means that the file cannot grow.
	ErrFull = errors.New("store is full")
)

// Options say how a volume is opened. Package swap describes them.
type Options struct {
	ReadOnly, MustExist, Temporary bool
	MaxSize                        int64
	// BesideWriter, with ReadOnly, takes no lock on a file of format 2.
	BesideWriter bool
}

// A Volume is an open file. It is safe for concurrent use, and keeps a
// caller's memory only until the transfer has ended.
type Volume struct {
	disk    Disk
	options Options
	block   int64 // no write covers a part of one
	space   space
	readers readerLocks
	newPath string // of the file, if Open made it

	resizing *semaphore.Weighted
	length   atomic.Int64 // the file is at least this long, unless someone else cut it
	trims    atomic.Int64 // how often we have made it shorter
	durable  atomic.Int64 // a length that holds all that the superblocks lead to

	bytesRead, bytesWritten atomic.Int64
	broken                  atomic.Pointer[error] // why nothing may be written any more
}

// New returns the volume on d, and makes a new store there if d is empty.
// If it fails, d is still the caller's.
func New(d Disk, opts Options) (*Volume, error) {
	size, _, err := d.Stat()
	if err != nil {
		return nil, err
	}
	v := &Volume{disk: d, options: opts, block: int64(d.Mode().Alignment), resizing: semaphore.NewWeighted(1)}
	v.options.MaxSize = min(cmp.Or(opts.MaxSize, format.MaxOffset), format.MaxOffset)
	v.space.block, v.space.size = v.block, size
	v.readers.holders, v.readers.needFileLock = make(map[uint64]int), make(map[uint64]bool)
	v.length.Store(size)
	switch {
	case size > 0 || opts.Temporary:
		return v, nil
	case opts.ReadOnly || opts.MustExist:
		return nil, fmt.Errorf("%w: the file is empty", format.ErrNoMagic)
	}
	return v, v.create()
}

// Block returns the unit of writes.
func (v *Volume) Block() int64 { return v.block }

// MaxSize returns the length that the file may grow to.
func (v *Volume) MaxSize() int64 { return v.options.MaxSize }

// Mode says how bytes reach the disk.
func (v *Volume) Mode() aio.Mode { return v.disk.Mode() }

// ReadOnly reports whether the file is open for reading only.
func (v *Volume) ReadOnly() bool { return v.options.ReadOnly }

// Temporary reports whether the file has no name, so that nothing need be durable.
func (v *Volume) Temporary() bool { return v.options.Temporary }

// Moved returns the bytes of all transfers so far.
func (v *Volume) Moved() (read, written int64) { return v.bytesRead.Load(), v.bytesWritten.Load() }

// Length asks the disk how long the file is. Beside a writer that can differ from Size.
func (v *Volume) Length() (int64, error) {
	size, _, err := v.disk.Stat()
	return size, err
}

// ReadAt implements io.ReaderAt.
func (v *Volume) ReadAt(p []byte, off int64) (int, error) {
	n, err := v.disk.ReadAt(p, off)
	v.bytesRead.Add(int64(n))
	return n, err
}

// WriteAt implements io.WriterAt, for whole blocks.
func (v *Volume) WriteAt(p []byte, off int64) (int, error) {
	n, err := v.disk.WriteAt(p, off)
	v.bytesWritten.Add(int64(n))
	return n, markFull(err)
}

// Submit starts requests. The function that it returns must be called once: it
// waits for them all, and returns the error of each, or nil if none failed.
func (v *Volume) Submit(ctx context.Context, write bool, requests []Request) (wait func() []error) {
	waiters := v.disk.Submit(ctx, write, requests)
	return func() (errs []error) {
		var moved int64
		for i, w := range slices.Backward(waiters) { // from the back, to wake only once
			n, err := w.Wait()
			if moved += int64(n); err != nil {
				if errs == nil {
					errs = make([]error, len(waiters))
				}
				errs[i] = markFull(err)
			}
		}
		if write {
			v.bytesWritten.Add(moved)
		} else {
			v.bytesRead.Add(moved)
		}
		return errs
	}
}

// Aligned returns n bytes of the Go heap that direct I/O can use without a copy.
func Aligned(n int) []byte {
	p := make([]byte, n+format.Unit)
	skip := int(extent.RoundUp(int64(pinned.Addr(p)), format.Unit) - int64(pinned.Addr(p)))
	return p[skip : skip+n]
}

// markFull makes the filesystem's ways to say "no room" match ErrFull. Where it
// cannot reserve space, they come from a write.
func markFull(err error) error {
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) || errors.Is(err, syscall.EFBIG) {
		return fmt.Errorf("%w: %w", ErrFull, err)
	}
	return err
}

// IsDamage reports whether a read failed because of what the disk holds, and
// not for a reason such as a lack of memory.
func IsDamage(err error) bool {
	return slices.ContainsFunc([]error{format.ErrCorrupt, io.EOF, syscall.EIO, syscall.EBADMSG, syscall.EILSEQ}, func(damage error) bool {
		return errors.Is(err, damage)
	})
}

// Broken returns why the volume takes no more writes, or nil.
func (v *Volume) Broken() error {
	if err := v.broken.Load(); err != nil {
		return *err
	}
	return nil
}

// breakOn stops all writing after a failure that leaves the state of the disk
// unknown. Only a new Open can find out which commit is there.
func (v *Volume) breakOn(err error) error {
	if err != nil {
		why := fmt.Errorf("store takes no more writes until it is reopened, after: %w", err)
		v.broken.CompareAndSwap(nil, &why)
	}
	return err
}

// Close closes the file.
func (v *Volume) Close() error { return v.disk.Close() }
