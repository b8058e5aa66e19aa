package atomicfile

import (
	"errors"
	"io/fs"
	"os"
)

// regularFile describes the file that name leads to, or returns nil.
func regularFile(name string) fs.FileInfo {
	if info, err := os.Stat(name); err == nil && info.Mode().IsRegular() {
		return info
	}
	return nil
}

// firstMode is the mode in which the replacement of old is written. It shows
// others no more than old does, and lets its owner open it a second time.
func firstMode(old fs.FileInfo) fs.FileMode {
	if old == nil {
		return 0o666
	}
	return old.Mode().Perm() | 0o600
}

// keepAccess gives f the mode and the owner of the file that it replaces.
func (f *File) keepAccess() error {
	if f.old == nil {
		return nil
	}
	err := f.Chmod(f.old.Mode().Perm())
	copyOwner(f.File, f.old)
	// On FAT and many network mounts, the mount's options set the modes of all files.
	if errors.Is(err, fs.ErrPermission) || errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	return err
}

// Inherit puts an empty file at name, with the mode and the owner of the file
// from, so that what then replaces it has those too. If from is no file, it does nothing.
func Inherit(name, from string) error {
	old := regularFile(from)
	if old == nil {
		return nil
	}
	empty, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, firstMode(old))
	if err != nil {
		return err
	}
	return errors.Join((&File{File: empty, old: old}).keepAccess(), empty.Close())
}
