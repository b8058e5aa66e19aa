//go:build !linux

package handle

// descriptorLimit only lets the package compile: the engine needs Linux, and
// New returns its error.
func descriptorLimit() uint64 { return 0 }
