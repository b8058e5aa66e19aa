package format

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"slices"
)

const magic = "NVMEAIO\x1a"

// A Superblock is the root of a store.
type Superblock struct {
	Version    int
	ID         [16]byte
	Generation uint64 // grows with every superblock that is written; 0 for a new store

	Commit     uint64  // the generation of the last commit
	CommitTime int64   // in nanoseconds since 1970, or 0 if it is not known
	Catalog    Pointer // of the last commit; null if that is empty
	Snapshots  Pointer // to the list of snapshots; null if there are none
	Usage      Usage
	Table      Table

	// These two differ between the files of a store. A file that is joining has
	// yet to get a root, and has no other field than the version and the ids.
	Member  MemberID
	Joining bool

	Index Index // only in format 1, in the place of Catalog
}

// Root returns what sb has in common with the superblocks of the other members.
func (sb Superblock) Root() Superblock {
	sb.Member = MemberID{}
	return sb
}

// Size returns the bytes of the superblock with the table that follows it.
func (sb Superblock) Size() int { return SuperblockSize + len(sb.Table) }

// Usage says how much of the files the commits take, so that a reader need not
// load them all to find out. Nothing is allocated by these figures.
type Usage struct {
	Commit    int64 // the bytes of the last commit
	Snapshots int64 // the further bytes of named snapshots
	Readers   int64 // the further bytes of commits that are kept only for readers
}

// Total returns all the bytes in use.
func (u Usage) Total() int64 { return u.Commit + u.Snapshots + u.Readers }

// wireHeader is the start of a superblock in every format.
type wireHeader struct {
	Magic      [8]byte
	Version    uint32
	_          uint32
	Features   uint64 // a reader must know every bit that is set
	ID         [16]byte
	Generation uint64
}

const headerSize = 48

// wireRoots follows the header in format 2.
type wireRoots struct {
	Member, Members    uint32
	Commit             uint64
	Catalog, Snapshots [PointerSize]byte
	Usage              Usage
	Serial             uint64
	TableSize          uint32
	TableSum           uint32
	CommitTime         int64
}

// Encode writes sb to the first Size bytes of p. It knows format 1
// too, so that one superblock of such a store can be repaired from the other.
func (sb Superblock) Encode(p []byte) {
	clear(p[:SuperblockSize])
	copy(p[SuperblockSize:sb.Size()], sb.Table)
	// Encode fails only for lack of room, and these structs take under a third of it.
	_, _ = binary.Encode(p, le, wireHeader{Magic: [8]byte([]byte(magic)), Version: uint32(sb.Version), ID: sb.ID, Generation: sb.Generation})
	if sb.Version == 1 {
		_, _ = binary.Encode(p[headerSize:], le, sb.Index)
	} else {
		members := len(sb.Table.Members())
		if sb.Joining {
			members = 0
		}
		_, _ = binary.Encode(p[headerSize:], le, wireRoots{
			Member: uint32(sb.Member.Number), Members: uint32(members), Serial: sb.Member.Serial, Commit: sb.Commit, Usage: sb.Usage,
			TableSize: uint32(len(sb.Table)), TableSum: Checksum([]byte(sb.Table)), CommitTime: sb.CommitTime,
			Catalog: [PointerSize]byte(sb.Catalog.Append(nil)), Snapshots: [PointerSize]byte(sb.Snapshots.Append(nil)),
		})
	}
	le.PutUint32(p[SuperblockSize-4:], Checksum(p[:SuperblockSize-4]))
}

// EncodedSize returns how many bytes DecodeSuperblock may need, given the first sector.
func EncodedSize(p []byte) int {
	var w wireRoots
	if len(p) >= SuperblockSize && bytes.HasPrefix(p, []byte(magic)) {
		_, _ = binary.Decode(p[headerSize:], le, &w)
	}
	return SuperblockSize + int(min(w.TableSize, MaxTableSize))
}

// DecodeSuperblock parses p, which is short if the file ends early.
func DecodeSuperblock(p []byte) (Superblock, error) {
	switch {
	case !bytes.HasPrefix(p, []byte(magic)):
		return Superblock{}, ErrNoMagic
	case len(p) < SuperblockSize:
		return Superblock{}, corrupt("superblock", "is cut short")
	case le.Uint32(p[SuperblockSize-4:]) != Checksum(p[:SuperblockSize-4]):
		return Superblock{}, corrupt("superblock", "fails its checksum")
	}
	var h wireHeader
	_, _ = binary.Decode(p, le, &h) // p is long enough, here and below
	switch {
	case h.Version > Version:
		return Superblock{}, fmt.Errorf("%w: version %d, and this program reads up to %d", ErrNewer, h.Version, Version)
	case h.Features != 0:
		return Superblock{}, fmt.Errorf("%w: it needs features %#x, which this program lacks", ErrNewer, h.Features)
	}
	sb := Superblock{Version: int(h.Version), ID: h.ID, Generation: h.Generation}
	if sb.Version == 2 {
		if err := sb.decodeTable(p); err != nil {
			return Superblock{}, err
		}
	}
	if sb.Version == 1 && sb.decodeIndex(p[headerSize:]) || sb.Version == 2 && sb.decodeRoots(p[headerSize:]) {
		blank := Superblock{Version: sb.Version, ID: sb.ID, Joining: sb.Joining}
		if sb.Generation > 0 && sb.Generation <= MaxGeneration && !sb.Joining || sb.Root() == blank {
			return sb, nil
		}
	}
	return Superblock{}, corrupt("superblock", "has impossible values")
}

func (sb *Superblock) decodeTable(p []byte) error {
	var w wireRoots
	_, _ = binary.Decode(p[headerSize:], le, &w)
	table := p[SuperblockSize:min(EncodedSize(p), len(p))]
	if len(table) != int(w.TableSize) || Checksum(table) != w.TableSum {
		return corrupt("table of members", "fails its checksum")
	}
	sb.Table = Table(table)
	return nil
}

func (sb *Superblock) decodeIndex(p []byte) (ok bool) {
	_, _ = binary.Decode(p, le, &sb.Index)
	sb.Commit = sb.Generation
	x := sb.Index
	return sb.Generation == 0 || x.Size >= EmptyIndexSize && x.Size <= MaxIndexSize && validOffset(x.At[0]) && validOffset(x.At[1])
}

func (sb *Superblock) decodeRoots(p []byte) (ok bool) {
	var w wireRoots
	_, _ = binary.Decode(p, le, &w)
	sb.Commit, sb.CommitTime, sb.Usage = w.Commit, w.CommitTime, w.Usage
	catalog, catalogOK := decodePointer(w.Catalog[:])
	snapshots, snapshotsOK := decodePointer(w.Snapshots[:])
	sb.Catalog, sb.Snapshots = catalog, snapshots
	sb.Member, sb.Joining = MemberID{int(w.Member), w.Serial}, w.Members == 0
	members, ok := sb.Table.decode()
	listed := len(members) == int(w.Members) && slices.ContainsFunc(members, func(m Member) bool { return m.MemberID == sb.Member })
	u := w.Usage
	return ok && (listed || sb.Joining) && w.Member < MaxMembers && w.Commit <= sb.Generation && catalogOK && snapshotsOK && snapshots.Kind != Directory &&
		min(u.Commit, u.Snapshots, u.Readers) >= 0 && max(u.Commit, u.Snapshots, u.Readers) <= math.MaxInt64/4
}
