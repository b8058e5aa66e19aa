package checkpoint

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/nvmeaio/nvmeaio/checkpoint/internal/storage"
	"github.com/nvmeaio/nvmeaio/internal/extent"
	"github.com/nvmeaio/nvmeaio/pinmem"
)

// A span is a wanted part of a tensor's piece in a shard, or of the shard's header.
type span struct {
	file     dataEntry
	tensor   string // unless it is of the header
	isHeader bool   // it is checked, but not delivered
	sums     checksums
	offset   int64 // of the piece in the file
	size     int64 // of the piece
	from, to int64 // in the piece
}

func (p *piece) span(rec *record, from, to int64) span {
	return span{file: rec.shardFile(p.Shard), tensor: p.Name, sums: p.checksums, offset: p.Offset, size: p.size(rec), from: from, to: to}
}

func (m *manifest) headerSpan(rec *record, shard int) span {
	h := m.Shards[shard-1]
	return span{file: rec.shardFile(shard), isHeader: true, sums: h.checksums, size: h.Size, to: h.Size}
}

// chunks returns the range of the piece that the span's checksums cover.
func (s *span) chunks() (from, to int64) {
	return s.from - s.from%s.sums.ChunkSize, min(ceilDiv(s.to, s.sums.ChunkSize)*s.sums.ChunkSize, s.size)
}

// pages returns the range of the file to read, which is whole pages for direct I/O.
func (s *span) pages() (from, to int64) {
	from, to = s.chunks()
	return extent.RoundDown(s.offset+from, pageSize), extent.RoundUp(s.offset+to, pageSize)
}

const (
	pageSize  = 4096
	batchSize = 8 << 20
	// fetchAhead is how many batches are in memory or on their way.
	fetchAhead = 8
)

// A batch is the spans that one buffer holds, in the order of their delivery.
type batch struct {
	spans  []span
	size   int64 // at least what the spans take
	buffer *pinmem.Buffer
	data   [][]byte // the checked bytes that have yet to be delivered
	done   chan struct{}
	err    error
}

// takeBatch removes a batch from the start of spans, and may cut one of them for that.
func takeBatch(spans []span) (*batch, []span) {
	b := &batch{done: make(chan struct{})}
	for len(spans) > 0 {
		s := spans[0]
		from, to := s.pages()
		if room := batchSize - b.size; to-from > room {
			// End at the last chunk border that fits.
			s.to = from + room - s.offset
			if s.to -= s.to % s.sums.ChunkSize; s.to > s.from {
				b.spans, b.size, spans[0].from = append(b.spans, s), batchSize, s.to
			}
			break
		}
		b.spans, b.size, spans = append(b.spans, s), b.size+to-from, spans[1:]
	}
	return b, spans
}

// A request is one read, for spans whose pages touch.
type request struct {
	file     dataEntry
	from, to int64
	spans    []int // their places in the batch
}

func (b *batch) requests() (requests []*request) {
	order := make([]int, len(b.spans))
	for i := range order {
		order[i] = i
	}
	slices.SortFunc(order, func(i, j int) int {
		x, y := &b.spans[i], &b.spans[j]
		return cmp.Or(strings.Compare(x.file.name, y.file.name), cmp.Compare(x.offset+x.from, y.offset+y.from))
	})
	var last *request
	for _, i := range order {
		from, to := b.spans[i].pages()
		if last == nil || last.file != b.spans[i].file || from > last.to {
			last = &request{file: b.spans[i].file, from: from}
			requests = append(requests, last)
		}
		last.to, last.spans = max(last.to, to), append(last.spans, i)
	}
	return requests
}

// load reads and checks the batch.
func (b *batch) load(ctx context.Context, a *attempt) error {
	b.data = make([][]byte, len(b.spans))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(storage.Parallel / 2) // several batches load at once
	free := b.buffer.Bytes()
	for _, r := range b.requests() {
		memory := free[:min(r.to, r.file.size)-r.from]
		free = free[r.to-r.from:]
		group.Go(func() error {
			err := a.readData(ctx, r.file.name, memory, r.from)
			for i := 0; i < len(r.spans) && err == nil; i++ {
				b.data[r.spans[i]], err = b.spans[r.spans[i]].check(a, memory, r.from)
			}
			return err
		})
	}
	return group.Wait()
}

// check finds the span in memory, which holds its file from off on, and returns the
// bytes to deliver.
func (s *span) check(a *attempt, memory []byte, off int64) ([]byte, error) {
	from, to := s.chunks()
	chunks := memory[s.offset+from-off:][:to-from]
	if bad := s.sums.firstBad(chunks, from); bad >= 0 {
		what := fmt.Sprintf("tensor %.200q", s.tensor)
		if s.isHeader {
			what = "the header"
		}
		return nil, a.damage(s.file.name, "%s fails its checksum in the chunk at byte %d of the file", what, s.offset+from+bad)
	}
	if s.isHeader {
		return nil, nil
	}
	return chunks[s.from-from : s.to-from], nil
}
