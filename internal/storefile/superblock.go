// Package storefile encodes and decodes the bytes of a store, as docs/format.md
// specifies them. It does no I/O of its own and trusts nothing that it reads.
//
//	0        64 KiB   128 KiB
//	| super A | super B | chunks and index copies, anywhere ...
package storefile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
)

// The constants of the format.
const (
	Version = 1

	SuperblockSize    = 512 // one sector, so that no disk tears it
	SuperblockSpacing = 64 << 10
	DataStart         = 2 * SuperblockSpacing

	Unit      = 4096 // divides every offset
	ChunkSize = 64 << 10

	MaxGeneration   = 1<<63 - 1
	MaxIndexSize    = 1 << 32
	MaxMetadataSize = 100_000_000
	MaxOffset       = 1 << 56
)

const magic = "NVMEAIO\x1a"

var (
	// ErrNoMagic means that the bytes were never a superblock.
	ErrNoMagic = errors.New("not an nvmeaio store")
	// ErrNewer means that a later version of the format is in use.
	ErrNewer = errors.New("store has a newer format")
	// ErrCorrupt means that bytes are not the ones that were written.
	ErrCorrupt = errors.New("store is damaged")
)

var le = binary.LittleEndian

// Checksum is the checksum of superblocks, the index and chunks.
func Checksum(p []byte) uint32 { return crc32.ChecksumIEEE(p) }

// A Superblock is the root of one commit.
type Superblock struct {
	ID         [16]byte
	Generation uint64 // 0 for a store that has no commit, and so no index
	IndexSize  int64
	IndexAt    [2]int64
	IndexSum   uint32
}

// wireSuperblock is the layout on disk.
type wireSuperblock struct {
	Magic    [8]byte
	Version  uint32
	_        uint32
	Features uint64 // a reader must know every bit that is set
	Superblock
	_   [432]byte
	Sum uint32
}

// Encode writes sb to the first SuperblockSize bytes of p.
func (sb Superblock) Encode(p []byte) {
	w := wireSuperblock{Magic: [8]byte([]byte(magic)), Version: Version, Superblock: sb}
	if n, err := binary.Encode(p, le, &w); err != nil || n != SuperblockSize {
		panic(fmt.Sprintf("storefile: superblock of %d bytes: %v", n, err))
	}
	le.PutUint32(p[SuperblockSize-4:], Checksum(p[:SuperblockSize-4]))
}

// DecodeSuperblock parses p, which is short if the file ends early.
func DecodeSuperblock(p []byte) (Superblock, error) {
	if !bytes.HasPrefix(p, []byte(magic)) {
		return Superblock{}, ErrNoMagic
	}
	var w wireSuperblock
	if _, err := binary.Decode(p, le, &w); err != nil {
		return Superblock{}, fmt.Errorf("%w: superblock is cut short", ErrCorrupt)
	}
	switch {
	case w.Sum != Checksum(p[:SuperblockSize-4]):
		return Superblock{}, fmt.Errorf("%w: superblock fails its checksum", ErrCorrupt)
	case w.Version > Version:
		return Superblock{}, fmt.Errorf("%w: version %d, and this program reads up to %d", ErrNewer, w.Version, Version)
	case w.Features != 0:
		return Superblock{}, fmt.Errorf("%w: it needs features %#x, which this program lacks", ErrNewer, w.Features)
	case w.Version == 0 || !w.plausible():
		return Superblock{}, fmt.Errorf("%w: superblock has impossible values", ErrCorrupt)
	}
	return w.Superblock, nil
}

func (sb Superblock) plausible() bool {
	if sb.Generation == 0 {
		return sb == Superblock{ID: sb.ID}
	}
	return sb.Generation <= MaxGeneration && sb.IndexSize >= EmptyIndexSize && sb.IndexSize <= MaxIndexSize &&
		validOffset(sb.IndexAt[0]) && validOffset(sb.IndexAt[1])
}

func validOffset(off int64) bool { return off >= DataStart && off <= MaxOffset && off%Unit == 0 }
