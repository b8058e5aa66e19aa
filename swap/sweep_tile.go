package swap

import (
	"slices"
	"sync"

	"github.com/nvmeaio/nvmeaio/swap/internal/catalog"
	"github.com/nvmeaio/nvmeaio/swap/internal/transfer"
)

// A tile is the elements of a part that one call of the function gets.
type tile struct {
	load       *load
	part       *part
	begin, end int64
	scales     *sharedChunk // nil if they are in the load's buffer
}

// A tileQueue cuts loads into tiles, in order. It is safe for concurrent use.
type tileQueue struct {
	loads chan *load  // whose reads have started
	fail  func(error) // is told of a failed read before any later tile is taken

	mu     sync.Mutex
	load   *load
	parts  []part // of load, that have elements left
	offset int64
}

// next waits for a tile that has been read, and reports false after the last.
func (q *tileQueue) next() (t tile, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.parts) == 0 {
		if q.load, ok = <-q.loads; !ok {
			return t, false
		}
		q.fail(q.load.read.Wait())
		q.parts, q.offset = q.load.parts, 0
	}
	p := &q.parts[0]
	t = tile{load: q.load, part: p, begin: max(q.offset, p.begin), end: p.end}
	if p.group.scales != nil {
		t.scales, t.end = p.scales.at(t.begin, p.end)
	}
	t.end = min(t.end, t.begin+p.group.tileLen)
	if q.offset = t.end; t.end == p.end {
		q.parts, q.offset = q.parts[1:], 0
	}
	return t, true
}

func (t tile) segments() []segment {
	return t.load.segments[t.part.firstSegment:][:len(t.part.group.operands)]
}

// openTile makes the memory of t ready for the function. The Tile's lists are put
// in *lists, which a worker reuses.
func (p *sweepPlan) openTile(t tile, lists *[][]byte) (Tile, error) {
	out := Tile{Group: t.part.index, Offset: t.begin, Len: int(t.end - t.begin)}
	all, segments := (*lists)[:0], t.segments()
	var updated, read int // where those operands end
	for i := range segments {
		s := &segments[i]
		if s.operand == t.part.group.scales {
			if t.scales != nil {
				s = &t.scales.segment
			}
			_, out.Scales = s.slice(t.begin, t.end)
			continue
		}
		start, memory := s.slice(t.begin, t.end)
		switch all = append(all, memory); s.role {
		case catalog.Update:
			updated, read = len(all), len(all)
		case catalog.Read:
			read = len(all)
		case catalog.Write:
			clear(memory) // or what the function leaves alone would be another tile's bytes
			continue
		}
		if p.workerSums(s.operand) {
			if err := p.store.transfers.Verify(p.old.Tensor(s.old), start, memory); err != nil {
				return out, err
			}
		}
	}
	*lists = all
	out.Update, out.Read, out.Write = all[:updated:updated], all[updated:read:read], slices.Clip(all[read:])
	return out, nil
}

// sumTile computes the checksums of t that are the worker's, after the function.
func (p *sweepPlan) sumTile(t tile) {
	segments := t.segments()
	for i := range segments {
		if s := &segments[i]; s.role != catalog.Read && p.workerSums(s.operand) {
			start, memory := s.slice(t.begin, t.end)
			transfer.Sum(p.claim.New(s.next), start, memory)
		}
	}
}
