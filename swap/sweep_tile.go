package swap

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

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

	overlap  transfer.Overlap
	limited  bool         // by the budget
	waiting  atomic.Bool  // for a load
	allWaits atomic.Int64 // for loads, in nanoseconds

	mu     sync.Mutex
	load   *load
	parts  []part // of load, that have elements left
	offset int64
	waited transfer.Split // for load
}

// next waits for a tile that has been read, and reports false after the last.
func (q *tileQueue) next(watch *transfer.Stopwatch) (t tile, ok bool) {
	q.lock(watch)
	defer q.mu.Unlock()
	if len(q.parts) == 0 && !q.nextLoad(watch) {
		return t, false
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

// lock takes the queue's mutex. While the worker that holds it waits for a load, this
// one waits for the same reasons. Otherwise it does not read the clock.
func (q *tileQueue) lock(watch *transfer.Stopwatch) {
	var waited time.Duration
	if q.waiting.Load() {
		waited = watch.Wait(transfer.ReadWait, q.mu.Lock)
	} else {
		before := q.allWaits.Load()
		q.mu.Lock()
		waited = time.Duration(q.allWaits.Load() - before)
		watch.Exclude(waited)
	}
	if waited > 0 {
		q.overlap.Count(watch, q.waited.ScaledTo(waited), q.limited)
	}
}

// nextLoad waits until the next load has been read, and reports false after the last.
func (q *tileQueue) nextLoad(watch *transfer.Stopwatch) (ok bool) {
	q.waiting.Store(true)
	defer q.waiting.Store(false)
	forBuffer := watch.Wait(transfer.BudgetWait, func() { q.load, ok = <-q.loads })
	if !ok {
		return false
	}
	var err error
	if q.waited, err = q.load.read.Await(watch); q.load.afterWrite {
		q.waited[transfer.WriteWait] += forBuffer
	} else {
		q.waited[transfer.ReadWait] += forBuffer
	}
	q.allWaits.Add(int64(q.waited.Total()))
	q.overlap.Count(watch, q.waited, q.limited)
	q.fail(err)
	q.parts, q.offset = q.load.parts, 0
	return true
}

func (t tile) segments() []segment {
	return t.load.segments[t.part.firstSegment:][:len(t.part.group.operands)]
}

// openTile makes the memory of t ready for the function. The Tile's lists reuse
// those of the worker's last tile.
func (p *sweepPlan) openTile(t tile, w *worker) (Tile, error) {
	out := Tile{Group: t.part.index, Offset: t.begin, Len: int(t.end - t.begin)}
	all, segments := w.lists[:0], t.segments()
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
			w.beginChecksums()
			if err := p.store.transfers.Verify(p.old.Tensor(s.old), start, memory); err != nil {
				return out, err
			}
		}
	}
	w.lists = all
	out.Update, out.Read, out.Write = all[:updated:updated], all[updated:read:read], slices.Clip(all[read:])
	return out, nil
}

// sumTile computes the checksums of t that are the worker's, after the function.
func (p *sweepPlan) sumTile(t tile, w *worker) {
	segments := t.segments()
	for i := range segments {
		if s := &segments[i]; s.role != catalog.Read && p.workerSums(s.operand) {
			start, memory := s.slice(t.begin, t.end)
			w.beginChecksums()
			transfer.Sum(p.claim.New(s.next), start, memory)
		}
	}
}
