package swap

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/swap/internal/catalog"
	"github.com/nvmeaio/nvmeaio/swap/internal/volume"
)

// Options are the settings of Open. The zero Options work.
type Options struct {
	// ReadOnly opens an existing store without ever changing the file. Several
	// readers can share a store, but not with a writer: OpenSnapshot is for that.
	ReadOnly bool

	// MustExist keeps Open from making a new store.
	MustExist bool

	// Temporary makes a new store in a file without a name, so that nothing is
	// left after Close or a kill. The path only picks the folder: itself if it
	// is one, else the one that it lies in. Commit then writes nothing, and
	// marks what Rollback returns to.
	Temporary bool

	// MaxSize caps the growth of the file, in bytes. Zero means no cap, and the
	// least is 256 KiB. A Put needs room for the new value beside the old.
	MaxSize int64

	// Engine moves the store's bytes, and must outlive it and its views. By
	// default the store has an engine of its own.
	Engine *aio.Engine
}

const minMaxSize = 256 << 10

func (o Options) check() error {
	switch {
	case o.Temporary && (o.ReadOnly || o.MustExist):
		return errors.New("a temporary store is always new and writable")
	case o.MaxSize != 0 && o.MaxSize < minMaxSize:
		return fmt.Errorf("MaxSize is %d; the least is %d", o.MaxSize, minMaxSize)
	}
	return nil
}

func (o Options) forVolume() volume.Options {
	return volume.Options{ReadOnly: o.ReadOnly, MustExist: o.MustExist, Temporary: o.Temporary, MaxSize: o.MaxSize}
}

// Open opens the store at path at its last commit. If the file is absent or
// empty, it makes a new store there, with mode 0600.
//
// It fails with ErrLocked, ErrNotStore, ErrNewerFormat or ErrCorrupt, and then
// leaves the file as it was. One damaged superblock or copy of a catalog page
// loses nothing, and a writable Open repairs it. An Open that fails leaves no
// new file.
//
// A store of format 1 becomes one of format 2 at its first commit, or here if
// its index has to be repaired. Programs built with the releases that wrote
// format 1 cannot open it after that.
func Open(path string, opts Options) (*Store, error) {
	s, err := open(path, opts, opts.forVolume(), catalog.Open)
	return s, newError("open", path, err)
}

// open returns a store on the catalog that load finds in the file.
func open(path string, opts Options, volumeOpts volume.Options, load func(*volume.Volume) (*catalog.Catalog, error)) (s *Store, err error) {
	if err := opts.check(); err != nil {
		return nil, err
	}
	f := &file{path: path, engine: opts.Engine, ownsEngine: opts.Engine == nil}
	if f.ownsEngine {
		if f.engine, err = aio.New(aio.Config{}); err != nil {
			return nil, err
		}
		defer func() {
			if err != nil {
				_ = f.engine.Close() // it holds nothing of the caller's
			}
		}()
	}
	if f.Volume, err = volume.Open(f.engine, path, volumeOpts); err != nil {
		return nil, err
	}
	c, err := load(f.Volume)
	if err != nil {
		return nil, f.Discard(err)
	}
	return newStore(f, c, volumeOpts.BesideWriter), nil
}

// A file is what a store shares with its views. The last of them closes it.
type file struct {
	*volume.Volume
	path       string
	engine     *aio.Engine
	ownsEngine bool
	users      atomic.Int64
}

func (f *file) release() error {
	if f.users.Add(-1) > 0 {
		return nil
	}
	err := f.Close()
	if f.ownsEngine {
		err = errors.Join(err, f.engine.Close())
	}
	return err
}
