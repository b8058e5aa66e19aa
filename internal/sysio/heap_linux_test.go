package sysio

import (
	"errors"
	"math"
	"os"
	"path/filepath"
	"testing"
)

func TestGroupLimit(t *testing.T) {
	root := t.TempDir()
	for name, text := range map[string]string{"a/memory.max": "100\n", "a/b/memory.max": "max\n", "memory/memory.limit_in_bytes": "200\n"} {
		path := filepath.Join(root, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	for groups, want := range map[string]int64{"": math.MaxInt64, "0::/\n": math.MaxInt64, "0::/a/b\n": 100, "3:cpu:/a\n2:memory:/docker/x\n": 200} {
		if got := groupLimit(root, groups); got != want {
			t.Errorf("%q gives %d; want %d", groups, got, want)
		}
	}
}
