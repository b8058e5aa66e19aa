//go:build !purego

package crc

import (
	"hash/crc32"
	"math"
	"sync"

	"golang.org/x/sys/cpu"
)

const (
	blockSize = 128
	// Less is faster in hash/crc32, which has to finish the folded block anyway.
	leastFolded = 1024
)

// Package cpu reports VPCLMULQDQ only together with AVX-512.
var canFold = cpu.X86.HasAVX2 && hasVPCLMULQDQ()

func hasVPCLMULQDQ() bool

// fold reduces one or more whole blocks to a single one. The CRC of that block,
// begun from a register of zeros, is the CRC of p.
//
//go:noescape
func fold(remainder *[blockSize]byte, p []byte)

// Checksum returns what crc32.ChecksumIEEE does.
func Checksum(p []byte) uint32 {
	if !canFold || cpu.X86.HasAVX512VPCLMULQDQ || len(p) < leastFolded {
		return crc32.ChecksumIEEE(p)
	}
	return foldedChecksum(p)
}

// What hash/crc32 gets escapes to the heap, so a local block would be garbage for each chunk.
var remainders = sync.Pool{New: func() any { return new([blockSize]byte) }}

// foldedChecksum needs at least one block.
func foldedChecksum(p []byte) uint32 {
	remainder := remainders.Get().(*[blockSize]byte)
	defer remainders.Put(remainder)
	whole := len(p) / blockSize * blockSize
	fold(remainder, p[:whole])
	sum := crc32.Update(math.MaxUint32, crc32.IEEETable, remainder[:]) // Update inverts the register first
	return crc32.Update(sum, crc32.IEEETable, p[whole:])
}
