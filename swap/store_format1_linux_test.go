package swap

import (
	"maps"
	"slices"

	"github.com/nvmeaio/nvmeaio/internal/extent"
	"github.com/nvmeaio/nvmeaio/swap/internal/format"
	"github.com/nvmeaio/nvmeaio/swap/internal/formattest"
)

// format1Sim returns a disk with a store of format 1 that holds want, laid out
// as the release did: the index, room for two more copies, then the data.
func format1Sim(want storeState) (*simDisk, format.Superblock) {
	var m image
	root := format.Superblock{Version: 1, ID: [16]byte{1}, Generation: 2, Commit: 2}
	encode := func(dataStart int64) []byte {
		index, off := formattest.Index{Metadata: want.metadata}, dataStart
		for _, name := range slices.Sorted(maps.Keys(want.tensors)) {
			v := want.tensors[name]
			t := formattest.Tensor{Name: name, DType: string(v.DType), Shape: v.Shape}
			for chunk := range slices.Chunk(v.Data, chunkSize) {
				m.write(chunk, off)
				t.Chunks = append(t.Chunks, formattest.Chunk{Offset: off, Sum: format.Checksum(chunk)})
				off += extent.RoundUp(int64(len(chunk)), format.Unit)
			}
			index.Tensors = append(index.Tensors, t)
		}
		m.resize(off)
		return index.Append(nil, root)
	}
	area := extent.RoundUp(int64(len(encode(format.DataStart))), format.Unit)
	m = nil
	index := encode(format.DataStart + 4*area)
	root.Index = format.Index{Size: int64(len(index)), At: [2]int64{format.DataStart, format.DataStart + area}, Sum: format.Checksum(index)}
	p := make([]byte, format.SuperblockSize)
	root.Encode(p)
	for i, off := range root.Index.At {
		m.write(p, int64(i)*format.SuperblockSpacing)
		m.write(index, off)
	}
	return newSimDisk(4096).holding(m), root
}
