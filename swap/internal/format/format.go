// Package format turns the bytes of a store into structs and back, as
// docs/format.md specifies them. It reads formats 1 and 2, has no I/O and no
// locks of its own, and trusts nothing that it reads.
//
//	0        64 KiB   128 KiB
//	| super A | super B | tensor data and catalog pages, anywhere ...
//
// Its types are plain data. A decoded value keeps none of the bytes that it came from.
package format

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/nvmeaio/nvmeaio/internal/crc"
)

// The constants of both formats.
const (
	Version = 2 // the one that is written

	SuperblockSize    = 512 // one sector, so that no disk tears it
	SuperblockSpacing = 64 << 10
	DataStart         = 2 * SuperblockSpacing

	Unit      = 4096 // divides every offset
	ChunkSize = 64 << 10

	MaxGeneration   = 1<<63 - 1
	MaxMetadataSize = 100_000_000
	MaxOffset       = 1 << addressBits
)

var (
	// ErrNoMagic means that the bytes were never a superblock.
	ErrNoMagic = errors.New("not an nvmeaio store")
	// ErrNewer means that a later version of the format is in use.
	ErrNewer = errors.New("store has a newer format")
	// ErrCorrupt means that bytes are not the ones that were written.
	ErrCorrupt = errors.New("store is damaged")
)

var le = binary.LittleEndian

// Checksum is the checksum of superblocks, pages and chunks.
func Checksum(p []byte) uint32 { return crc.Checksum(p) }

// PairSize returns what one metadata pair counts against MaxMetadataSize.
func PairSize(key, value string) int64 { return int64(8 + len(key) + len(value)) }

func validOffset(off int64) bool { return off >= DataStart && off < MaxOffset && off%Unit == 0 }

func corrupt(part, why string) error { return fmt.Errorf("%w: %s %s", ErrCorrupt, part, why) }
