package storefile

import (
	"bytes"
	"encoding/hex"
	"errors"
	"maps"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/nvmeaio/nvmeaio/internal/tensor"
)

var (
	sampleRoot = Superblock{
		ID: [16]byte{0: 0xAA, 15: 0xBB}, Generation: 7, IndexSize: 0x123, IndexAt: [2]int64{0x20000, 0x31000}, IndexSum: 0xDDCCBBAA,
	}
	sampleIndex = Index{
		Metadata: map[string]string{"k": "vw"},
		Tensors: []*Tensor{
			{Name: "ab", DType: "F32", Shape: []int64{1, 0x4001}, Size: 0x10004, Chunks: []Chunk{{0x21000, 0x04030201}, {}}},
		},
	}
)

func encoded(sb Superblock) []byte {
	p := make([]byte, SuperblockSize)
	sb.Encode(p)
	return p
}

// The bytes here were put together from docs/format.md.
func TestLayout(t *testing.T) {
	const id = "aa0000000000000000000000000000bb 0700000000000000"
	for _, test := range []struct {
		got  []byte
		want string
	}{
		{encoded(sampleRoot)[:508], "4e564d4541494f1a 01000000 00000000 0000000000000000" + id +
			"2301000000000000 0000020000000000 0010030000000000 aabbccdd" + strings.Repeat("00", 432)},
		{sampleIndex.Append(nil, sampleRoot), id + "01000000 01000000  01000000 6b 02000000 7677" +
			"0200 11 02 6162 0100000000000000 0140000000000000  0010020000000000 01020304  0000000000000000 00000000"},
	} {
		if got, want := hex.EncodeToString(test.got), strings.ReplaceAll(test.want, " ", ""); got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
	if got := Checksum([]byte("123456789")); got != 0xCBF43926 {
		t.Errorf("the checksum's check value is %#x", got)
	}
}

// readSealed reads p under a superblock that vouches for it.
func readSealed(p []byte, size int64) (Index, Superblock, error) {
	sb := Superblock{IndexSize: size, IndexSum: Checksum(p)}
	if len(p) >= 24 {
		sb.ID, sb.Generation = [16]byte(p), le.Uint64(p[16:])
	}
	x, err := ReadIndex(bytes.NewReader(p), 0, sb)
	return x, sb, err
}

func TestClaimsCostNoMemory(t *testing.T) {
	head := Index{}.Append(nil, sampleRoot)[:24]
	huge := Index{Tensors: []*Tensor{{Name: "a", DType: "U8", Shape: []int64{tensor.MaxSize}}}}
	for name, p := range map[string][]byte{
		"tensors":  le.AppendUint64(slices.Clone(head), 1<<64-1<<32),
		"metadata": le.AppendUint32(le.AppendUint64(slices.Clone(head), 1), MaxMetadataSize-8),
		"chunks":   huge.Append(nil, sampleRoot),
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, _, err := readSealed(p, MaxIndexSize)
		runtime.ReadMemStats(&after)
		if used := after.TotalAlloc - before.TotalAlloc; !errors.Is(err, ErrCorrupt) || used > 2*readSize {
			t.Errorf("%s: %d bytes allocated: %v", name, used, err)
		}
	}
}

func FuzzSuperblock(f *testing.F) {
	f.Add(encoded(sampleRoot)[:80])
	f.Add(encoded(Superblock{})[:80])
	f.Fuzz(func(t *testing.T, given []byte) {
		_, _ = DecodeSuperblock(given) // must not panic, whatever its length
		p := make([]byte, SuperblockSize)
		copy(p, given)
		le.PutUint32(p[508:], Checksum(p[:508]))
		sb, err := DecodeSuperblock(p)
		if err != nil {
			if !errors.Is(err, ErrCorrupt) && !errors.Is(err, ErrNoMagic) && !errors.Is(err, ErrNewer) {
				t.Fatalf("unexpected kind of error: %v", err)
			}
			return
		}
		if again := encoded(sb); !bytes.Equal(again[:12], p[:12]) || !bytes.Equal(again[16:76], p[16:76]) {
			t.Fatalf("%+v is not what was read", sb)
		}
		for _, off := range sb.IndexAt {
			if sb.Generation > 0 && (off < DataStart || off+sb.IndexSize <= off) {
				t.Fatalf("accepted %+v", sb)
			}
		}
	})
}

func FuzzIndex(f *testing.F) {
	f.Add(Index{}.Append(nil, sampleRoot))
	f.Add(sampleIndex.Append(nil, sampleRoot))
	f.Add(Index{
		Metadata: map[string]string{"": "", "é": "1"},
		Tensors:  []*Tensor{{Name: "s", DType: "U8", Chunks: []Chunk{{}}}, {Name: "e", DType: "F4", Shape: []int64{0, 1 << 62}}},
	}.Append(nil, sampleRoot))
	f.Fuzz(func(t *testing.T, p []byte) {
		x, sb, err := readSealed(p, int64(len(p)))
		if err != nil {
			if !errors.Is(err, ErrCorrupt) {
				t.Fatalf("unexpected kind of error: %v", err)
			}
			return
		}
		size := int64(EmptyIndexSize)
		for key, value := range x.Metadata {
			size += PairSize(key, value)
		}
		for _, v := range x.Tensors {
			if n, err := tensor.Size(v.DType, v.Shape); err != nil || n != v.Size || len(v.Chunks) != ChunkCount(n) || tensor.CheckName(v.Name) != nil {
				t.Fatalf("accepted %+v", v)
			}
			size += v.RecordSize()
		}
		again, _, err := readSealed(x.Append(nil, sb), size)
		if err != nil || size != int64(len(p)) || !maps.Equal(again.Metadata, x.Metadata) || !reflect.DeepEqual(again.Tensors, x.Tensors) {
			t.Fatalf("%d bytes do not survive a round trip as %d: %v", len(p), size, err)
		}
	})
}
