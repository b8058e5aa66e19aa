package atomicfile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"
)

func TestReplacementKeepsModeAndOwner(t *testing.T) {
	owner := os.Getuid()
	if owner == 0 {
		owner = 54321
	}
	for _, unnamed := range []opener{openUnnamed, noUnnamed} {
		for _, mode := range []fs.FileMode{0o600, 0o444, 0o666} {
			path := filepath.Join(t.TempDir(), "f")
			check(t, errors.Join(os.WriteFile(path, nil, 0o600), os.Chmod(path, mode), os.Chown(path, owner, -1)))
			f, err := create(path, path, unnamed)
			check(t, err)
			// The engine opens the file a second time, for direct I/O.
			info, err := f.Stat()
			if check(t, err); info.Mode()&0o600 != 0o600 || info.Mode()&^mode&0o077 != 0 {
				t.Errorf("the replacement of a file of mode %v is written in mode %v", mode, info.Mode())
			}
			check(t, errors.Join(f.Commit(), Inherit(path+".next", path), WriteFile(path+".next", nil)))
			for _, name := range []string{path, path + ".next"} {
				info, err := os.Stat(name)
				if check(t, err); info.Mode() != mode || int(info.Sys().(*syscall.Stat_t).Uid) != owner {
					t.Errorf("%s has mode %v, want %v; or it has another owner", name, info.Mode(), mode)
				}
			}
		}
	}
}
