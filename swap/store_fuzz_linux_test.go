package swap

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"testing"

	"github.com/nvmeaio/nvmeaio/swap/internal/format"
	"github.com/nvmeaio/nvmeaio/swap/internal/formattest"
)

// storeOfIndex returns a disk whose superblocks vouch for index, whatever it is.
func storeOfIndex(index []byte) *simDisk {
	const room = 64 << 10
	index = append(slices.Clone(index), make([]byte, max(format.EmptyIndexSize-len(index), 0))...)
	index = index[:min(len(index), room)]
	root := format.Superblock{
		Version: 1, ID: [16]byte(index), Generation: binary.LittleEndian.Uint64(index[16:]),
		Index: format.Index{Size: int64(len(index)), Sum: format.Checksum(index), At: [2]int64{1 << 20, 1<<20 + room}},
	}
	var m image
	p := make([]byte, format.SuperblockSize)
	root.Encode(p)
	for i, off := range root.Index.At {
		m.write(p, int64(i)*format.SuperblockSpacing)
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
	_, _, want := committedSim(f)
	d, root := format1Sim(want)
	f.Add(d.snapshot().bytes()[root.Index.At[0]:][:root.Index.Size], uint8(0))
	zeros := formattest.Chunk{Offset: 512 << 10, Sum: format.Checksum(make([]byte, 8))}
	next := formattest.Chunk{Offset: zeros.Offset + format.Unit, Sum: zeros.Sum}
	for i, chunks := range [][]formattest.Chunk{{zeros, next}, {next, zeros}, {zeros, zeros}, {{}, {Offset: format.MaxOffset}}, {zeros, {Offset: 1 << 20}}} {
		index := formattest.Index{Metadata: map[string]string{"k": "v"}, Tensors: []formattest.Tensor{
			{Name: "a", DType: "F64", Chunks: chunks[:1]}, {Name: "b", DType: "F32", Shape: []int64{2}, Chunks: chunks[1:]},
		}}
		f.Add(index.Append(nil, format.Superblock{Generation: 1}), uint8(i+1))
	}
	f.Fuzz(func(t *testing.T, index []byte, align uint8) { useIfItOpens(t, storeOfIndex(index), align) })
}

func FuzzOpenWithSuperblocks(f *testing.F) {
	const fields = 136 // the rest is padding
	current, _, want := committedSim(f)
	old, _ := format1Sim(want)
	for i, d := range []*simDisk{current, old} {
		root := d.snapshot()[0]
		f.Add(root[:fields], root[:fields], uint8(0), i == 1)
		f.Add(root[:48], root[:fields], uint8(1), i == 1)
		f.Add([]byte{}, root[:fields], uint8(2), i == 1)
	}
	f.Fuzz(func(t *testing.T, a, b []byte, align uint8, format1 bool) {
		d := current
		if format1 {
			d = old
		}
		m := d.snapshot()
		id := m[0][24:40] // it differs from run to run
		for i, given := range [][]byte{a, b} {
			p := make([]byte, format.SuperblockSize)
			reseal(p, func(p []byte) {
				copy(p, given)
				copy(p[24:40], id)
			})
			m.write(p, int64(i)*format.SuperblockSpacing)
		}
		useIfItOpens(t, d.holding(m), align)
	})
}
