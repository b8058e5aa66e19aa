package aio

import (
	"errors"
	"fmt"
	"io/fs"
	"math/bits"
	"os"
	"syscall"

	"github.com/nvmeaio/nvmeaio/internal/extent"
	"github.com/nvmeaio/nvmeaio/internal/sysio"
)

const (
	minAlign   = 4096
	maxAlign   = 64 << 10
	accessMode = os.O_RDONLY | os.O_WRONLY | os.O_RDWR
)

var errAppend = fmt.Errorf("O_APPEND would ignore the offsets of ops: %w", fs.ErrInvalid)

// OpenFile opens a file as os.OpenFile does, for direct I/O where the
// filesystem has it. O_APPEND is refused.
func (e *Engine) OpenFile(name string, flag int, perm fs.FileMode) (*File, error) {
	f := &File{engine: e, name: name}
	if err := e.opening(func() error { return f.open(flag&^sysio.Direct, perm) }); err != nil {
		return nil, f.pathError("open", err)
	}
	return f, nil
}

// NewFile returns a File for a file that is already open. The File has a
// descriptor of its own: file keeps its flags and position, and the caller
// closes each of the two.
func (e *Engine) NewFile(file *os.File) (*File, error) { return e.newFile(file, "") }

// newFile is NewFile. Given a reason for buffered I/O, it does not open the file again.
func (e *Engine) newFile(file *os.File, reason string) (*File, error) {
	conn, err := file.SyscallConn()
	if err != nil {
		return nil, fmt.Errorf("aio: NewFile: %w", err)
	}
	f := &File{engine: e, name: file.Name(), reason: reason}
	if conn.Control(func(fd uintptr) { err = e.opening(func() error { return f.reopen(int(fd)) }) }) != nil {
		err = fs.ErrClosed
	}
	if err != nil {
		return nil, f.pathError("open", err)
	}
	return f, nil
}

// opening holds off Close while open runs.
func (e *Engine) opening(open func() error) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.open {
		return errEngineClosed
	}
	e.users++
	e.mu.Unlock()
	err := open()
	e.mu.Lock()
	if e.users--; !e.open {
		e.drained.Broadcast()
	}
	return err
}

// open asks for direct I/O only once the file is open: with O_DIRECT among the
// flags, a refusal would come after the file has been created.
func (f *File) open(flag int, perm fs.FileMode) (err error) {
	if flag&os.O_APPEND != 0 {
		return errAppend
	}
	if !f.engine.config.RequireDirect {
		if f.fd, err = sysio.Open(f.name, flag, perm); err != nil {
			return err
		}
		return f.attach(flag, false)
	}

	// A refusal must leave no trace, so learn who made the file, and truncate last.
	created := flag&os.O_CREATE != 0
	if created {
		f.fd, err = sysio.Open(f.name, flag|os.O_EXCL, perm)
		created = flag&os.O_EXCL != 0 || !errors.Is(err, fs.ErrExist)
	}
	if !created {
		f.fd, err = sysio.Open(f.name, flag&^os.O_TRUNC, perm)
	}
	if err != nil {
		return err
	}
	if err = f.attach(flag, flag&os.O_TRUNC != 0); err != nil && created {
		err = errors.Join(err, os.Remove(f.name))
	}
	return err
}

func (f *File) reopen(fd int) error {
	flag, err := sysio.Flags(fd)
	if err != nil {
		return err
	}
	if flag&os.O_APPEND != 0 {
		return errAppend
	}
	info, err := sysio.Stat(fd)
	if err != nil {
		return err
	}
	f.id = info.ID
	if f.reason == "" {
		f.fd, err = f.openAgain(fd, flag)
	}
	if f.borrowed = f.reason != "" || err != nil; f.borrowed {
		if f.fd, err = sysio.Dup(fd); err != nil {
			return err
		}
	}
	return f.attach(flag, false)
}

// openAgain opens fd's file once more, for a descriptor with flags of its own.
func (f *File) openAgain(fd, flag int) (again int, err error) {
	for _, path := range []string{sysio.PathOf(fd), f.name} {
		if again, err = sysio.Open(path, flag&(accessMode|os.O_SYNC), 0); err != nil {
			continue
		}
		var info sysio.FileInfo
		if info, err = sysio.Stat(again); err == nil && info.ID != f.id {
			err = errors.New("the name now leads to another file")
		}
		if err == nil {
			err = sysio.SetDirect(again, false)
		}
		if err == nil {
			return again, nil
		}
		_ = sysio.Close(again)
	}
	return -1, err
}

// attach sets up f, whose descriptor is open, and adds it to the engine. If it
// fails, the descriptor is closed.
func (f *File) attach(flag int, truncate bool) error {
	e := f.engine
	info, err := sysio.Stat(f.fd)
	if e.hooks.describe != nil {
		e.hooks.describe(&info)
	}
	f.id, f.regular, f.bufferedFD = info.ID, info.Regular, -1
	f.readable, f.writable = flag&accessMode != os.O_WRONLY, flag&accessMode != os.O_RDONLY
	if err == nil {
		err = f.chooseMode(info, flag)
	}
	if err == nil && truncate && f.regular && f.writable {
		info.Size, err = 0, sysio.Truncate(f.fd, 0)
	}
	if err != nil {
		_ = sysio.Close(f.fd)
		return err
	}

	f.drive = e.driveFor(info)
	f.syncs.join(f.id)
	f.heapBlockSize = f.blockSize
	if split := e.splitSize(f.id.Device); split > 0 && split%f.align == 0 && split < f.blockSize {
		f.heapBlockSize -= f.blockSize % split
	}

	e.mu.Lock()
	defer e.mu.Unlock()
	if f.inode = e.inodes[f.id]; f.inode == nil {
		f.inode = new(inode)
		e.inodes[f.id] = f.inode
	}
	f.inode.files++
	f.inode.length, f.inode.covered = info.Size, info.Size
	e.files[f] = struct{}{}
	return nil
}

// forZFS corrects what ZFS says of direct I/O. It accepts O_DIRECT even where it
// ignores it, and names its record size although it needs only whole pages.
func forZFS(info sysio.FileInfo) sysio.FileInfo {
	if info.OffsetAlign == 0 {
		info.NoDirect = "ZFS does not confirm direct I/O, which needs a dataset without direct=disabled, an OpenZFS after 2.3.0, and Linux 6.1"
	}
	info.OffsetAlign = min(info.OffsetAlign, os.Getpagesize())
	return info
}

func (f *File) chooseMode(info sysio.FileInfo, flag int) error {
	if info.ZFS {
		info = forZFS(info)
	}
	// The edges of a write go through the page cache, so the unit has to cover
	// all that the cache writes back in one piece.
	leastAlign := max(minAlign, os.Getpagesize())
	align := max(leastAlign, info.OffsetAlign, info.MemoryAlign)
	if info.BlockSize <= maxAlign && bits.OnesCount(uint(info.BlockSize)) == 1 {
		align = max(align, info.BlockSize)
	}
	var refusal error
	switch {
	case f.reason != "":
		refusal = errors.New(f.reason)
	case info.NoDirect != "":
		refusal = errors.New(info.NoDirect)
	case align > maxAlign || bits.OnesCount(uint(align)) != 1 || info.MemoryAlign > os.Getpagesize():
		refusal = fmt.Errorf("the file needs an unusual alignment of %d bytes", align)
		align = leastAlign
	case f.borrowed && flag&sysio.Direct == 0:
		refusal = errors.New("the file is open without O_DIRECT and cannot be opened again")
	case !f.borrowed:
		if err := sysio.SetDirect(f.fd, true); err != nil {
			refusal = fmt.Errorf("the filesystem refuses O_DIRECT: %w", err)
		}
	}
	f.align, f.memoryAlign = int64(align), int64(os.Getpagesize())
	if info.MemoryAlign > 0 {
		f.memoryAlign = int64(max(info.MemoryAlign, info.OffsetAlign, 512))
		f.memoryAlign = min(f.memoryAlign, int64(os.Getpagesize()))
	}
	f.blockSize = extent.RoundUp(int64(f.engine.config.BlockSize), f.align)
	f.direct.Store(true)
	if refusal != nil {
		return f.fallBack(refusal)
	}
	return nil
}

// fallBack turns f into a buffered file, unless the engine is strict.
func (f *File) fallBack(why error) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.fallBackLocked(why)
}

func (f *File) fallBackLocked(why error) error {
	e := f.engine
	if e.config.RequireDirect {
		return fmt.Errorf("%w: %w", ErrNoDirect, why)
	}
	if !f.direct.Load() {
		return nil
	}
	if f.borrowed {
		if flag, err := sysio.Flags(f.fd); err != nil || flag&sysio.Direct != 0 {
			return why // the flag is the caller's
		}
	} else if err := sysio.SetDirect(f.fd, false); err != nil {
		return errors.Join(why, err)
	}
	f.direct.Store(false)
	f.reason = why.Error()
	e.report(&e.status.BufferedReason, "aio: using buffered I/O for a file", f.name+": "+f.reason)
	return nil
}

// openBuffered makes sure that the edges of an unaligned write have a way to go.
func (f *File) openBuffered() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.released || f.bufferedFD >= 0 || !f.direct.Load() {
		return nil
	}
	flag, err := sysio.Flags(f.fd)
	if err != nil {
		return err
	}
	if f.bufferedFD, err = f.openAgain(f.fd, flag); err == nil {
		return nil
	}
	err = fmt.Errorf("no second descriptor for the edges of an unaligned write: %w", err)
	if errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) {
		return err // passes, so it is no reason to give up direct I/O
	}
	return f.fallBackLocked(err)
}

// splitSize returns how much memory on small pages one command of a disk can
// take, or 0 if that is not known.
func (e *Engine) splitSize(device uint64) int64 {
	e.mu.Lock()
	size, known := e.splitSizes[device]
	e.mu.Unlock()
	if !known && e.splitSizes != nil {
		size = int64(sysio.MaxSegments(device) * os.Getpagesize())
		e.mu.Lock()
		defer e.mu.Unlock()
		e.splitSizes[device] = size
	}
	return size
}
