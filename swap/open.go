package swap

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/internal/atomicfile"
	"github.com/nvmeaio/nvmeaio/internal/sysio"
)

// Options are the settings of Open. The zero Options work.
type Options struct {
	// ReadOnly opens an existing store without ever changing the file. Several
	// readers can share a store, but not with a writer.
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

	// Engine moves the store's bytes, and must outlive it. By default the
	// store has an engine of its own.
	Engine *aio.Engine
}

const (
	minMaxSize = 256 << 10

	// A killed writer keeps its lock until the disk has taken its last writes.
	lockPatience = time.Second
	lockPoll     = 10 * time.Millisecond
)

func (o Options) check() error {
	switch {
	case o.Temporary && (o.ReadOnly || o.MustExist):
		return errors.New("a temporary store is always new and writable")
	case o.MaxSize != 0 && o.MaxSize < minMaxSize:
		return fmt.Errorf("MaxSize is %d; the least is %d", o.MaxSize, minMaxSize)
	}
	return nil
}

// Open opens the store at path at its last commit. If the file is absent or
// empty, it makes a new store there, with mode 0600.
//
// It fails with ErrLocked, ErrNotStore, ErrNewerFormat or ErrCorrupt, and then
// leaves the file as it was. One damaged superblock or index copy loses
// nothing, and a writable Open repairs it. An Open that fails leaves no new file.
func Open(path string, opts Options) (s *Store, err error) {
	defer func() { err = newError("open", path, err) }()
	if err := opts.check(); err != nil {
		return nil, err
	}
	engine := opts.Engine
	if engine == nil {
		if engine, err = aio.New(aio.Config{}); err != nil {
			return nil, err
		}
		defer func() {
			if err != nil {
				_ = engine.Close() // it holds nothing of the caller's
			}
		}()
	}
	_, statErr := os.Stat(path)
	file, err := openFile(engine, path, opts)
	if err != nil {
		return nil, err
	}
	if d := (engineDisk{file, engine}); opts.Temporary {
		s, err = openDisk(d, path, opts)
	} else {
		s, err = openNamed(d, path, opts, errors.Is(statErr, fs.ErrNotExist))
	}
	if err != nil {
		_ = file.Close() // nothing was stored
		return nil, err
	}
	s.engine, s.ownsEngine = engine, opts.Engine == nil
	return s, nil
}

// openNamed is openDisk with the steps that need the file's name.
func openNamed(d disk, path string, opts Options, wasAbsent bool) (s *Store, err error) {
	// Another process may have made a store there before we had the lock.
	if size, sizeErr := d.Size(); wasAbsent && sizeErr == nil && size == 0 && !opts.ReadOnly && !opts.MustExist {
		defer func() {
			if err != nil {
				err = errors.Join(err, atomicfile.Remove(path))
			}
		}()
	}
	if err := dropCache(path); err != nil {
		return nil, err
	}
	if s, err = openDisk(d, path, opts); err != nil || opts.ReadOnly {
		return s, err
	}
	// Also for an old store: its maker may have died before doing this.
	return s, syncFolderOf(path)
}

// dropCache makes reads show the disk. After a failed sync, Linux keeps the
// pages that it could not write and calls them clean, so the cache can hold a
// commit that the disk never got.
func dropCache(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := sysio.DropCache(f); !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return nil
}

func openFile(engine *aio.Engine, path string, opts Options) (*aio.File, error) {
	if opts.Temporary {
		return openTemporary(engine, path)
	}
	flag := os.O_RDWR | os.O_CREATE
	if opts.ReadOnly {
		flag = os.O_RDONLY
	} else if opts.MustExist {
		flag = os.O_RDWR
	}
	for deadline := time.Now().Add(lockPatience); ; time.Sleep(lockPoll) {
		file, err := openLocked(engine, path, flag, !opts.ReadOnly)
		if !errors.Is(err, ErrLocked) || time.Now().After(deadline) {
			return file, err
		}
	}
}

// openLocked makes one attempt. The last holder of the lock may have removed or
// replaced the file, and commits to one without a name would be lost.
func openLocked(engine *aio.Engine, path string, flag int, exclusive bool) (*aio.File, error) {
	before, statErr := os.Stat(path)
	if statErr == nil && !before.Mode().IsRegular() && !before.IsDir() {
		return nil, fmt.Errorf("%w: it is not a regular file", ErrNotStore)
	}
	file, err := engine.OpenFile(path, flag, 0o600)
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return nil, pathErr.Err // the caller names the path
	} else if err != nil {
		return nil, err
	}
	if statErr != nil {
		before, _ = os.Stat(path) // just made; nil is the same as no file
	}
	locked, err := file.TryLock(exclusive)
	if after, _ := os.Stat(path); locked && os.SameFile(before, after) {
		return file, nil
	}
	_ = file.Close() // nothing was written
	return nil, cmp.Or(err, ErrLocked)
}

func openTemporary(engine *aio.Engine, path string) (*aio.File, error) {
	folder := path
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		folder = filepath.Dir(path)
	}
	file, err := sysio.OpenUnnamed(folder, folder, 0o600)
	if err != nil {
		// Without O_TMPFILE the file has a name for a moment.
		if file, err = os.CreateTemp(folder, ".nvmeaio-*.tmp"); err != nil {
			return nil, err
		}
		defer func() { _ = os.Remove(file.Name()) }()
	}
	defer file.Close()
	return engine.NewFile(file)
}

func syncFolderOf(path string) error {
	target, err := filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	return atomicfile.SyncDir(filepath.Dir(target))
}
