package volume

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
	"github.com/nvmeaio/nvmeaio/swap/internal/format"
)

const (
	// LockTimeout is how long Open tries for the file's lock. A killed writer
	// keeps it until the disk has taken its last writes.
	LockTimeout = time.Second
	lockPoll    = 10 * time.Millisecond
)

// Open opens and locks the file at path. If it fails, it leaves no new file.
func Open(engine *aio.Engine, path string, opts Options) (*Volume, error) {
	if opts.Temporary {
		return openTemporary(engine, path, opts)
	}
	for deadline := time.Now().Add(LockTimeout); ; time.Sleep(lockPoll) {
		v, err := openNamed(engine, path, opts)
		if !errors.Is(err, ErrLocked) || time.Now().After(deadline) {
			return v, err
		}
	}
}

// openNamed makes one attempt.
func openNamed(engine *aio.Engine, path string, opts Options) (v *Volume, err error) {
	flag := os.O_RDWR | os.O_CREATE
	if opts.ReadOnly {
		flag = os.O_RDONLY
	} else if opts.MustExist {
		flag = os.O_RDWR
	}
	before, statErr := os.Stat(path)
	if statErr == nil && !before.Mode().IsRegular() && !before.IsDir() {
		return nil, fmt.Errorf("%w: it is not a regular file", format.ErrNoMagic)
	}
	file, err := engine.OpenFile(path, flag, 0o600)
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return nil, pathErr.Err // the caller names the path
	} else if err != nil {
		return nil, err
	}
	d, newPath := fileDisk{file, engine}, ""
	defer func() {
		if err != nil {
			v, err = nil, discard(d, newPath, err)
		}
	}()
	if opts.BesideWriter {
		return openBesideWriter(d, path, opts)
	}

	if statErr != nil {
		before, _ = os.Stat(path) // just made; nil is the same as no file
	}
	// The last holder of the lock may have removed or replaced the file, and
	// commits to a file without a name would be lost.
	locked, err := file.TryLock(!opts.ReadOnly)
	if after, _ := os.Stat(path); !locked || !os.SameFile(before, after) {
		return nil, cmp.Or(err, ErrLocked)
	}
	// Another process may have made a store there before we had the lock.
	if size, err := file.Size(); err == nil && size == 0 && flag&os.O_CREATE != 0 && errors.Is(statErr, fs.ErrNotExist) {
		newPath = path
	}
	if err := dropCache(path); err != nil {
		return nil, err
	}
	if v, err = New(d, opts); err != nil || opts.ReadOnly {
		return v, err
	}
	v.newPath = newPath
	// Also for an old store: its maker may have died before doing this.
	return v, syncFolderOf(path)
}

// openBesideWriter locks only a file of format 1, whose writers do not know
// the locks of readers.go.
func openBesideWriter(d fileDisk, path string, opts Options) (*Volume, error) {
	if err := dropCache(path); err != nil {
		return nil, err
	}
	v, err := New(d, opts)
	if err != nil {
		return nil, err
	}
	if root, err := v.ReadRoot(); err != nil || root.Version > 1 {
		return v, err
	}
	if locked, err := d.TryLock(false); !locked {
		return nil, cmp.Or(err, fmt.Errorf("%w, and can be read beside a writer only once a commit has upgraded it from format 1", ErrLocked))
	}
	root, err := v.ReadRoot()
	if err == nil && root.Version > 1 { // the writer upgraded it before it left
		err = d.Unlock()
	}
	return v, err
}

// Discard closes a volume that could not be loaded because of err, and removes
// the file if Open made it. It returns err with any failure of that.
func (v *Volume) Discard(err error) error { return discard(v.disk, v.newPath, err) }

func discard(d Disk, newPath string, err error) error {
	if newPath != "" {
		err = errors.Join(err, atomicfile.Remove(newPath))
	}
	_ = d.Close() // nothing was stored
	return err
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

func openTemporary(engine *aio.Engine, path string, opts Options) (*Volume, error) {
	folder := path
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		folder = filepath.Dir(path)
	}
	unnamed, err := sysio.OpenUnnamed(folder, folder, 0o600)
	if err != nil {
		// Without O_TMPFILE the file has a name for a moment.
		if unnamed, err = os.CreateTemp(folder, ".nvmeaio-*.tmp"); err != nil {
			return nil, err
		}
		defer func() { _ = os.Remove(unnamed.Name()) }()
	}
	defer unnamed.Close()
	file, err := engine.NewFile(unnamed)
	if err != nil {
		return nil, err
	}
	d := fileDisk{file, engine}
	v, err := New(d, opts)
	if err != nil {
		return nil, discard(d, "", err)
	}
	return v, nil
}

func syncFolderOf(path string) error {
	target, err := filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	return atomicfile.SyncDir(filepath.Dir(target))
}
