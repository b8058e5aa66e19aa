package swap

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"testing"

	"github.com/nvmeaio/nvmeaio/internal/storefile"
)

// storeOfIndex returns a disk whose superblocks vouch for index, whatever it is.
func storeOfIndex(index []byte) *simDisk {
	const room = 64 << 10
	index = append(slices.Clone(index), make([]byte, max(storefile.EmptyIndexSize-len(index), 0))...)
	index = index[:min(len(index), room)]
	root := storefile.Superblock{
		ID: [16]byte(index), Generation: binary.LittleEndian.Uint64(index[16:]),
		IndexSize: int64(len(index)), IndexSum: storefile.Checksum(index),
		IndexAt: [2]int64{1 << 20, 1<<20 + room},
	}
	var m image
	p := make([]byte, storefile.SuperblockSize)
	root.Encode(p)
	for i, off := range root.IndexAt {
		m.write(p, int64(i)*storefile.SuperblockSpacing)
		m.write(index, off)
	}
	m.resize(1<<20 + 2*room)
	return newSimDisk(4096).holding(m)
}

// useIfItOpens demands of any file that it is refused untouched, or else
// behaves as a store, with at worst some damaged tensors.
func useIfItOpens(t *testing.T, d *simDisk, align uint8) {
	ctx, before := context.Background(), d.snapshot()
	d.align, d.capacity = alignments[int(align)%len(alignments)], 4<<20
	s, err := openLean(d, Options{})
	if err != nil {
		if !errors.Is(err, ErrCorrupt) && !errors.Is(err, ErrNotStore) && !errors.Is(err, ErrNewerFormat) {
			t.Fatalf("unexpected kind of error: %v", err)
		}
		if !slices.Equal(d.snapshot(), before) {
			t.Fatalf("the file was changed before %v", err)
		}
		return
	}
	defer s.Close()
	if s.Stats().TensorBytes > leanScratch || s.Stats().Generation > 1<<62 {
		return // too slow to read, or near its last commit
	}
	for i, name := range slices.Collect(s.Names()) {
		if _, err := s.GetTo(ctx, name, io.Discard); err != nil {
			wantError(t, err, ErrCorrupt)
		} else if i%2 == 0 {
			continue
		}
		noError(t, s.Delete(name))
	}
	err = errors.Join(s.Put(ctx, randomTensor("new", 1, 70_000)), s.Commit(ctx), s.Compact(ctx, nil))
	if errors.Is(err, ErrFull) {
		return
	}
	noError(t, err)
	want, err := readState(s)
	noError(t, errors.Join(err, s.Check(ctx, nil), opensAt(d.killed(), Options{}, []storeState{want})))
}

func FuzzOpenWithIndex(f *testing.F) {
	d, s, _ := committedSim(f)
	f.Add(d.snapshot().bytes()[s.root.IndexAt[0]:][:s.root.IndexSize], uint8(0))
	zeros := storefile.Chunk{Offset: 512 << 10, Sum: storefile.Checksum(make([]byte, 8))}
	next := storefile.Chunk{Offset: zeros.Offset + storefile.Unit, Sum: zeros.Sum}
	for i, chunks := range [][]storefile.Chunk{{zeros, next}, {next, zeros}, {zeros, zeros}, {{}, {Offset: storefile.MaxOffset}}, {zeros, {Offset: 1 << 20}}} {
		index := storefile.Index{Metadata: map[string]string{"k": "v"}, Tensors: []*storefile.Tensor{
			{Name: "a", DType: "F64", Chunks: chunks[:1]}, {Name: "b", DType: "F32", Shape: []int64{2}, Chunks: chunks[1:]},
		}}
		f.Add(index.Append(nil, storefile.Superblock{Generation: 1}), uint8(i+1))
	}
	f.Fuzz(func(t *testing.T, index []byte, align uint8) { useIfItOpens(t, storeOfIndex(index), align) })
}

func FuzzOpenWithSuperblocks(f *testing.F) {
	const fields = 80 // the rest is padding
	d, _, _ := committedSim(f)
	sound := d.snapshot()
	f.Add(sound[0][:fields], sound[0][:fields], uint8(0))
	f.Add(sound[0][:48], sound[0][:fields], uint8(1))
	f.Add([]byte{}, sound[0][:fields], uint8(2))
	f.Fuzz(func(t *testing.T, a, b []byte, align uint8) {
		m := slices.Clone(sound)
		for i, given := range [][]byte{a, b} {
			p := make([]byte, storefile.SuperblockSize)
			reseal(p, func(p []byte) {
				copy(p, given)
				copy(p[24:40], sound[0][24:]) // the id differs from run to run
				if len(given) >= fields {
					copy(p[72:76], sound[0][72:]) // and with it the index's checksum
				}
			})
			m.write(p, int64(i)*storefile.SuperblockSpacing)
		}
		useIfItOpens(t, d.holding(m), align)
	})
}
