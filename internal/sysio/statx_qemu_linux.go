//go:build qemuuser

package sysio

// qemu-user 7.2 passes direct I/O on, but clears the alignments that statx returns, which
// reads as a refusal. So tests that run under it do not ask, as on Linux before 6.1.
const statxDirect = 0
