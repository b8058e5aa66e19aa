//go:build !qemuuser

package sysio

import "golang.org/x/sys/unix"

// statxDirect asks statx what direct I/O needs.
const statxDirect = unix.STATX_DIOALIGN
