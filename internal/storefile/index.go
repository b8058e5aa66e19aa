package storefile

import (
	"bufio"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/nvmeaio/nvmeaio/internal/tensor"
)

// EmptyIndexSize is the size of an index without metadata and tensors.
const EmptyIndexSize = 16 + 8 + 4 + 4

const chunkRecordSize = 8 + 4

// A Chunk is the place and checksum of ChunkSize bytes of a tensor, or of the
// rest of it. The zero Chunk stands for zeros and takes no space.
type Chunk struct {
	Offset int64
	Sum    uint32
}

// A Tensor is one entry of the index.
type Tensor struct {
	Name   string
	DType  string
	Shape  []int64
	Size   int64 // follows from DType and Shape
	Chunks []Chunk
}

// ChunkCount returns the number of chunks that hold size bytes.
func ChunkCount(size int64) int { return int((size + ChunkSize - 1) / ChunkSize) }

// RecordSize returns the bytes that t takes in the index.
func (t *Tensor) RecordSize() int64 {
	return int64(4 + len(t.Name) + 8*len(t.Shape) + chunkRecordSize*ChunkCount(t.Size))
}

// PairSize returns the bytes that one metadata pair takes in the index.
func PairSize(key, value string) int64 { return int64(8 + len(key) + len(value)) }

// An Index is the contents of one commit.
type Index struct {
	Metadata map[string]string
	Tensors  []*Tensor
}

// Append appends the encoded index of the commit that sb will describe.
func (x Index) Append(p []byte, sb Superblock) []byte {
	p = append(p, sb.ID[:]...)
	p = le.AppendUint64(p, sb.Generation)
	p = le.AppendUint32(p, uint32(len(x.Metadata)))
	p = le.AppendUint32(p, uint32(len(x.Tensors)))
	for _, key := range slices.Sorted(maps.Keys(x.Metadata)) {
		for _, s := range []string{key, x.Metadata[key]} {
			p = append(le.AppendUint32(p, uint32(len(s))), s...)
		}
	}
	for _, t := range x.Tensors {
		p = le.AppendUint16(p, uint16(len(t.Name)))
		p = append(p, byte(tensor.Code(t.DType)), byte(len(t.Shape)))
		p = append(p, t.Name...)
		for _, n := range t.Shape {
			p = le.AppendUint64(p, uint64(n))
		}
		for _, c := range t.Chunks {
			p = le.AppendUint32(le.AppendUint64(p, uint64(c.Offset)), c.Sum)
		}
	}
	return p
}

const readSize = 1 << 20

// VerifyIndex checks that the copy of sb's index at off has the right checksum.
func VerifyIndex(file io.ReaderAt, off int64, sb Superblock) error {
	sum := crc32.NewIEEE()
	n, err := io.CopyBuffer(sum, io.NewSectionReader(file, off, sb.IndexSize), make([]byte, min(readSize, sb.IndexSize)))
	switch {
	case err != nil:
		return err
	case n < sb.IndexSize:
		return errCutShort
	case sum.Sum32() != sb.IndexSum:
		return errIndexSum
	}
	return nil
}

var (
	errCutShort = fmt.Errorf("%w: index is cut short", ErrCorrupt)
	errIndexSum = fmt.Errorf("%w: index fails its checksum", ErrCorrupt)
)

// ReadIndex reads the copy of sb's index at off. Its memory grows with the
// valid bytes that it has read, whatever counts they claim. It does not look
// for repeated names or overlapping chunks.
func ReadIndex(file io.ReaderAt, off int64, sb Superblock) (Index, error) {
	sum := crc32.NewIEEE()
	src := io.TeeReader(io.NewSectionReader(file, off, sb.IndexSize), sum)
	d := decoder{r: bufio.NewReaderSize(src, int(min(readSize, sb.IndexSize))), left: sb.IndexSize}
	x := Index{Metadata: make(map[string]string)}

	head := d.bytes(EmptyIndexSize)
	if d.err == nil && ([16]byte(head) != sb.ID || le.Uint64(head[16:]) != sb.Generation) {
		d.fail(errors.New("it belongs to another commit"))
	}
	pairs, tensors := le.Uint32(head[24:]), le.Uint32(head[28:])
	room := int64(MaxMetadataSize)
	for ; pairs > 0 && d.err == nil; pairs-- {
		key := d.text(&room)
		if _, repeated := x.Metadata[key]; repeated {
			d.fail(errors.New("a metadata key is repeated"))
		}
		x.Metadata[key] = d.text(&room)
	}
	for ; tensors > 0 && d.err == nil; tensors-- {
		x.Tensors = append(x.Tensors, d.tensor())
	}
	switch {
	case d.err != nil:
		return Index{}, d.err
	case d.left > 0 || sum.Sum32() != sb.IndexSum:
		return Index{}, errIndexSum
	}
	return x, nil
}

// A decoder keeps its first error, and yields zeros after it.
type decoder struct {
	r    *bufio.Reader
	left int64
	buf  []byte
	err  error
}

func (d *decoder) fail(why error) {
	if d.err == nil {
		d.err = fmt.Errorf("%w: index: %w", ErrCorrupt, why)
	}
}

// bytes returns the next n bytes, which last until the next call.
func (d *decoder) bytes(n int) []byte {
	d.buf = slices.Grow(d.buf[:0], n)[:n]
	if d.err == nil {
		d.left -= int64(n)
		if _, d.err = io.ReadFull(d.r, d.buf); errors.Is(d.err, io.EOF) || errors.Is(d.err, io.ErrUnexpectedEOF) {
			d.err = errCutShort
		}
	}
	if d.err != nil {
		clear(d.buf)
	}
	return d.buf
}

func (d *decoder) text(room *int64) string {
	n := int64(le.Uint32(d.bytes(4)))
	if *room -= 4 + n; *room < 0 || n > d.left {
		d.fail(errors.New("metadata is too long"))
		return ""
	}
	// In steps, as the file may be far shorter than its superblock says.
	var text strings.Builder
	for ; n > 0 && d.err == nil; n -= ChunkSize {
		text.Write(d.bytes(int(min(n, ChunkSize))))
	}
	if !utf8.ValidString(text.String()) {
		d.fail(errors.New("metadata is not UTF-8"))
	}
	return text.String()
}

func (d *decoder) tensor() *Tensor {
	head := d.bytes(4)
	nameLength, code, rank := int(le.Uint16(head)), int(head[2]), int(head[3])
	if code >= len(tensor.Types) {
		d.fail(fmt.Errorf("unknown dtype %d", code))
		return nil
	}
	t := &Tensor{Name: string(d.bytes(nameLength)), DType: tensor.Types[code].Name}
	t.Shape = slices.Grow(t.Shape, rank)
	for range rank {
		t.Shape = append(t.Shape, int64(le.Uint64(d.bytes(8))))
	}
	var err error
	t.Size, err = tensor.Size(t.DType, t.Shape)
	if err = errors.Join(err, tensor.CheckName(t.Name)); err != nil {
		d.fail(err)
	}
	count := ChunkCount(t.Size)
	t.Chunks = make([]Chunk, 0, min(count, 1<<14))
	for len(t.Chunks) < count && d.err == nil {
		p := d.bytes(chunkRecordSize)
		c := Chunk{int64(le.Uint64(p)), le.Uint32(p[8:])}
		if c != (Chunk{}) && !validOffset(c.Offset) {
			d.fail(fmt.Errorf("chunk at impossible offset %d", c.Offset))
		}
		t.Chunks = append(t.Chunks, c)
	}
	return t
}
