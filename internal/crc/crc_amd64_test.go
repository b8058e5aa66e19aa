//go:build !purego

package crc

import "testing"

// With AVX-512, Checksum does not reach the assembly.
func TestFoldedChecksumIsIEEE(t *testing.T) {
	if !canFold {
		t.Skip("the processor has no VPCLMULQDQ")
	}
	wantIEEE(t, foldedChecksum, blockSize)
}
