package volume

import (
	"errors"
	"fmt"

	"github.com/nvmeaio/nvmeaio/swap/internal/format"
)

// Locks are advisory, so rm, mv, cp and truncate all work on an open store.
// The checks here keep a commit from claiming that such a file holds it.

const rescue = "export what is still readable to another file"

var errRemoved = errors.New("its file was removed or replaced while it was open, so nothing would find a commit; " + rescue)

// Writable returns why nothing may be written now, or nil. It must be asked
// before each batch of writes: they could hide that the file was cut short.
func (v *Volume) Writable() error {
	_, err := v.stat()
	return err
}

func (v *Volume) stat() (unlinked bool, err error) {
	if err := v.Broken(); err != nil {
		return false, err
	}
	trims, want := v.trims.Load(), v.length.Load()
	size, unlinked, err := v.disk.Stat()
	if err == nil && size < want && trims == v.trims.Load() {
		err = v.breakOn(fmt.Errorf("%w: its file was truncated from %d to %d bytes while it was open; %s", format.ErrCorrupt, want, size, rescue))
	}
	return unlinked, err
}

// Unchanged is Writable for a file that must also still have a name, and root
// in one of its superblocks. A rename is harmless.
func (v *Volume) Unchanged(root format.Superblock) error {
	if unlinked, err := v.stat(); err != nil || v.options.Temporary {
		return err
	} else if unlinked {
		return errRemoved
	}
	var readErr error
	for i := range 2 {
		found, err := v.readSuperblock(i, format.DataStart)
		if err == nil && found == root {
			return nil
		} else if err != nil && !errors.Is(err, format.ErrCorrupt) && !errors.Is(err, format.ErrNoMagic) && !errors.Is(err, format.ErrNewer) {
			readErr = err
		}
	}
	if readErr != nil {
		return readErr
	}
	return v.breakOn(fmt.Errorf("%w: its file was overwritten or replaced while it was open; %s", format.ErrCorrupt, rescue))
}
