package atomicfile

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/nvmeaio/nvmeaio/internal/sysio"
)

// openUnnamed returns a file in dir that has no name yet, and goes by name in
// errors. It returns nil if there can be none, or no way to name it later.
func openUnnamed(dir, name string) *os.File {
	fd, err := unix.Open(dir, unix.O_TMPFILE|unix.O_RDWR|unix.O_CLOEXEC, 0o666)
	if err != nil {
		return nil
	}
	f := os.NewFile(uintptr(fd), name)
	if _, err := os.Stat(sysio.PathOf(fd)); err != nil {
		_ = f.Close()
		return nil
	}
	return f
}

func linkUnnamed(f *os.File, name string) error {
	return unix.Linkat(unix.AT_FDCWD, sysio.PathOf(int(f.Fd())), unix.AT_FDCWD, name, unix.AT_SYMLINK_FOLLOW)
}
