package volume

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"

	"github.com/nvmeaio/nvmeaio/swap/internal/format"
)

// create writes the one sector that makes an empty file a store. The rest, its
// sync included, is a repair like any other.
func (v *Volume) create() error {
	root := format.Superblock{Version: format.Version}
	_, _ = rand.Read(root.ID[:]) // never fails
	if err := v.sendSuperblock(0, root); err != nil {
		// What the write left would be refused as a foreign file from now on.
		return errors.Join(err, v.disk.Truncate(0))
	}
	return nil
}

// readSuperblock reads superblock i of a file that has size bytes.
func (v *Volume) readSuperblock(i int, size int64) (format.Superblock, error) {
	off := int64(i) * format.SuperblockSpacing
	p := Aligned(format.Unit)[:min(max(size-off, 0), format.Unit)]
	if len(p) > 0 {
		n, err := v.ReadAt(p, off)
		if err != nil && !errors.Is(err, io.EOF) {
			return format.Superblock{}, err
		}
		p = p[:n]
	}
	return format.DecodeSuperblock(p)
}

func (v *Volume) readSuperblocks() (roots [2]format.Superblock, errs [2]error) {
	size, err := v.Length()
	for i := range roots {
		if errs[i] = err; err == nil {
			roots[i], errs[i] = v.readSuperblock(i, size)
		}
	}
	return roots, errs
}

// ReadRoot returns the newer of the two superblocks.
func (v *Volume) ReadRoot() (root format.Superblock, err error) {
	// Beside a writer, each of the two reads can meet the write of its superblock.
	const tries = 3
	for range tries {
		if root, err = newestRoot(v.readSuperblocks()); err == nil || !v.options.BesideWriter {
			break
		}
	}
	return root, err
}

func newestRoot(roots [2]format.Superblock, errs [2]error) (format.Superblock, error) {
	a, b := roots[0], roots[1]
	for _, err := range errs {
		// The other may be valid and older, but no longer describes the file.
		if errors.Is(err, format.ErrNewer) {
			return a, err
		}
	}
	switch {
	case errs[0] == nil && errs[1] == nil && a.ID != b.ID:
		return a, fmt.Errorf("%w: its superblocks are those of two different stores", format.ErrCorrupt)
	case errs[0] == nil && (errs[1] != nil || a.Generation >= b.Generation):
		return a, nil
	case errs[1] == nil:
		return b, nil
	case errors.Is(errs[0], format.ErrNoMagic):
		return a, errs[1]
	}
	return a, errs[0]
}

// RepairRoot brings both superblocks up to root. A lagging one points to space
// that now counts as free, so this comes before any other write.
func (v *Volume) RepairRoot(root format.Superblock) error {
	// What was read may have come from a cache that the last writer never flushed.
	if err := v.disk.Sync(); err != nil {
		return err
	}
	roots, errs := v.readSuperblocks()
	if roots[0] != root && roots[1] != root { // then neither is safe to write
		return fmt.Errorf("its superblocks changed or failed between two reads: %w", cmp.Or(errs[0], errs[1], format.ErrCorrupt))
	}
	for i := range roots {
		if roots[i] != root {
			if err := v.writeSuperblock(i, root); err != nil {
				return err
			}
		}
	}
	return nil
}

// WriteRoot makes root durable, with all that was written before it. If it
// fails, the volume is broken.
//
// Each sync is a step that a crash can fall between: data and pages are durable
// before a superblock points to them, and one superblock is whole while the
// other is written.
func (v *Volume) WriteRoot(root format.Superblock) error {
	err := v.disk.Sync()
	for i := 0; i < 2 && err == nil; i++ {
		err = v.writeSuperblock(i, root)
	}
	if err == nil {
		v.durable.Store(v.Size())
	}
	return v.breakOn(err)
}

// writeSuperblock returns once superblock i is durable.
func (v *Volume) writeSuperblock(i int, root format.Superblock) error {
	if err := v.sendSuperblock(i, root); err != nil {
		return err
	}
	return v.disk.Sync()
}

func (v *Volume) sendSuperblock(i int, root format.Superblock) error {
	p := Aligned(int(v.block))
	root.Encode(p)
	n, err := v.disk.WriteAt(p, int64(i)*format.SuperblockSpacing)
	v.bytesWritten.Add(int64(n))
	return err
}

// CheckRoot returns what is wrong with the two superblocks, which should hold root.
func (v *Volume) CheckRoot(root format.Superblock) (findings []error) {
	roots, errs := v.readSuperblocks()
	for i, err := range errs {
		// A crash can leave B one step behind A, which for a new store is absent.
		absent := errors.Is(err, format.ErrNoMagic)
		if i == 1 && (absent && root.Generation == 0 || err == nil && roots[i].Generation+1 == root.Generation) {
			continue
		}
		if absent || errors.Is(err, format.ErrNewer) || err == nil && roots[i] != root && v.Broken() == nil {
			err = fmt.Errorf("%w: it was overwritten", format.ErrCorrupt)
		}
		if err != nil {
			findings = append(findings, fmt.Errorf("superblock %c: %w", 'A'+i, err))
		}
	}
	return findings
}
