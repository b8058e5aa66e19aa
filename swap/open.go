package swap

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/internal/logs"
	"github.com/nvmeaio/nvmeaio/swap/internal/catalog"
	"github.com/nvmeaio/nvmeaio/swap/internal/volume"
)

// Options are the settings of Open and its kin. The zero Options work.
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

	// MaxSize caps the growth of each file, in bytes. Zero means no cap, and the
	// least is 256 KiB. A Put needs room for the new value beside the old.
	MaxSize int64

	// Engine moves the store's bytes, and must outlive it and its views. By
	// default the store has an engine of its own for each drive.
	Engine *aio.Engine

	// FindMembers lets OpenStriped and OpenStripedSnapshot look for the members
	// that their paths leave out, as Open does.
	FindMembers bool

	// AllowMissing opens a store for reading although members are missing,
	// unreadable or out of date. Tensors with a part in one of those fail with
	// ErrMissingMember. Check names them, and the others can be exported.
	AllowMissing bool

	// Logger, if set, gets warnings of fallbacks, retries and damaged copies, up to
	// 10 of a kind in a minute. The store's own engines use it too. Its handler must
	// not use the store.
	Logger *slog.Logger `json:"-"`
}

const minMaxSize = 256 << 10

func (o Options) check() error {
	switch {
	case o.Temporary && (o.ReadOnly || o.MustExist):
		return errors.New("a temporary store is always new and writable")
	case o.AllowMissing && !o.ReadOnly:
		return errors.New("AllowMissing needs ReadOnly")
	case o.MaxSize != 0 && o.MaxSize < minMaxSize:
		return fmt.Errorf("MaxSize is %d; the least is %d", o.MaxSize, minMaxSize)
	}
	return nil
}

func (o Options) forVolume() volume.Options {
	return volume.Options{
		ReadOnly: o.ReadOnly, MustExist: o.MustExist, Temporary: o.Temporary, MaxSize: o.MaxSize,
		FindMembers: o.FindMembers, AllowMissing: o.AllowMissing, Log: logs.New(o.Logger),
	}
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
//
// If the file is a member of a store on several drives, Open finds the others at
// their recorded paths. It does so only if this one is still at its own, so that a
// copy never writes to the original's files. OpenStriped takes files that have moved.
func Open(path string, opts Options) (*Store, error) {
	opts.FindMembers = true
	return OpenStriped([]string{path}, opts)
}

// OpenStriped is Open for one store over several files, one on each drive, which
// moves data at their combined speed. There are at most MaxMembers, in any order.
//
// A path where the file is absent or empty adds a member, at one instant and with
// the mode of the others, and later writes spread over it too.
// If all are so, they make a new store. After a kill the same call completes what it began.
// Adding a member to a store of format 1 upgrades that store to format 2.
//
// The paths must name every member, wherever it is now. Before any write, one that
// is not there is refused with ErrMissingMember. One that belongs to another store,
// is named twice or is an older copy is refused with ErrWrongMember.
func OpenStriped(paths []string, opts Options) (*Store, error) {
	return opening{paths: paths, options: opts, load: catalog.Open}.run()
}

// An opening is what sets the ways to open a store apart.
type opening struct {
	paths   []string
	options Options
	isView  bool
	config  aio.Config   // for the store's own engines
	prepare func() error // if set, runs once the settings are known to be good
	load    func(*volume.Volume) (*catalog.Catalog, error)
}

func (o opening) run() (s *Store, err error) {
	f := new(file)
	if len(o.paths) > 0 {
		f.path = o.paths[0]
	}
	defer func() { err = newError("open", f.path, err) }()
	if err := o.options.check(); err != nil {
		return nil, err
	}
	o.config.Logger = cmp.Or(o.options.Logger, o.config.Logger)
	if f.engines, err = newEngines(o.options.Engine, o.config); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = f.engines.close() // they hold nothing of the caller's
		}
	}()
	if o.prepare != nil {
		if err := o.prepare(); err != nil {
			return nil, err
		}
	}
	volumeOpts := o.options.forVolume()
	volumeOpts.BesideWriter = o.isView
	if f.Volume, err = volume.Open(f.engines.forDrive, o.paths, volumeOpts); err != nil {
		return nil, err
	}
	c, err := o.load(f.Volume)
	if err != nil {
		return nil, f.Discard(err)
	}
	return newStore(f, c, o.isView), nil
}

// A file is what a store shares with its views. The last of them closes it.
type file struct {
	*volume.Volume
	path    string // the first that was named
	engines engines
	users   atomic.Int64
}

func (f *file) release() error {
	if f.users.Add(-1) > 0 {
		return nil
	}
	return errors.Join(f.Close(), f.engines.close())
}
