//go:build !cgo || !linux

package dl

import (
	"errors"
	"fmt"
	"runtime"
	"unsafe"
)

// Supported returns why this program cannot load libraries, or nil.
func Supported() error {
	if runtime.GOOS != "linux" {
		return fmt.Errorf("vendor libraries need Linux: %w", errors.ErrUnsupported)
	}
	return fmt.Errorf("vendor libraries need cgo; build this program with CGO_ENABLED=1: %w", errors.ErrUnsupported)
}

func open(string) (unsafe.Pointer, error)          { return nil, Supported() }
func lookup(unsafe.Pointer, string) unsafe.Pointer { return nil }
