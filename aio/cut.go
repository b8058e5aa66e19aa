package aio

import (
	"github.com/nvmeaio/nvmeaio/internal/extent"
	"github.com/nvmeaio/nvmeaio/internal/sysio"
)

// maxSegments bounds the ops that merge into one request.
const maxSegments = 256

// hasWork reports whether next would return a request.
func (e *Engine) hasWork() bool {
	return e.nextReady() != nil || e.head(&e.unstaged) != nil
}

// backlog estimates how many requests wait for a lane, counting up to limit.
func (e *Engine) backlog(limit int) int {
	n := 0
	for r := e.ready.front(); r != nil && n < limit; r = r.link.following() {
		n++
	}
	for s := e.unstaged.front(); s != nil && n < limit; s = s.link.following() {
		n += 1 + int(min((s.end-s.off-1)/s.op.file.blockSize, int64(limit)))
	}
	return n
}

// nextReady holds staged requests back while the kernel has its share of the
// staging memory. A device that ends its whole queue at once would otherwise
// get all of it, and the disk and the copies would take turns.
func (e *Engine) nextReady() *request {
	r := e.ready.front()
	if r != nil && r.slot != nil && e.staging.inKernel >= e.staging.kernelShare {
		return nil
	}
	return r
}

// next returns the request for a lane to run next, or nil. The oldest op goes
// first, so that a caller who waits in order gets each result soonest.
func (e *Engine) next() *request {
	r, s := e.nextReady(), e.head(&e.unstaged)
	switch {
	case r != nil && (s == nil || r.segments[0].op.node.ID <= s.op.node.ID):
		r.link.remove()
		return r
	case s != nil:
		f := s.op.file
		if s.op.lease == nil && s.end-s.off > f.blockSize {
			return e.cut(s, f.heapBlockSize)
		}
		return e.cut(s, f.blockSize)
	}
	return nil
}

// cut makes a request of at most limit bytes from the front of s, and from the
// small spans that follow it in both the queue and the file.
func (e *Engine) cut(s *span, limit int64) *request {
	r := e.spare.front()
	if r == nil {
		r = new(request)
	} else {
		r.link.remove()
	}
	f := s.op.file
	*r = request{file: f, write: s.op.write, route: s.route, off: s.off, segments: r.segments[:0], bufs: r.bufs[:0]}
	if s.route&viaCache == 0 {
		r.off = extent.RoundDown(s.off, f.align)
	}
	limit += r.off
	for {
		next := s.neighbour()
		r.need = min(s.end, limit)
		r.segments = append(r.segments, segment{op: s.op, off: s.off, end: r.need})
		s.op.pending++
		if s.off = r.need; s.off < s.end {
			break
		}
		s.dequeue()
		if next == nil || next.route != r.route || r.route&alone != 0 || next.end > limit || len(r.segments) == maxSegments {
			break
		}
		s = next
	}
	r.pos, r.end = r.off, r.need
	if r.route&viaCache == 0 {
		r.end = extent.RoundUp(r.need, f.align)
	}
	return r
}

// head returns the first span of a queue, or nil if there is none or it has to
// wait for a preallocation.
//
// ext4 runs direct writes that extend a file one at a time, so a run of them
// gets its space first.
func (e *Engine) head(queue *list[span]) *span {
	s := queue.front()
	if s == nil || !s.op.write || s.route&viaCache != 0 {
		return s
	}
	f := s.op.file
	if s.end <= f.inode.covered || !f.regular {
		return s
	}
	if e.allocating {
		return nil
	}
	last := s
	for n := s.neighbour(); n != nil; n = n.neighbour() {
		last = n
	}
	if last.end-s.off <= f.blockSize {
		f.inode.covered = last.end
		return s
	}
	// The ops stay pending meanwhile: the file must not grow after they have ended.
	var ops []*Op
	for n := s; n != nil; n = n.neighbour() {
		n.op.pending++
		ops = append(ops, n.op)
	}
	e.allocating = true
	off, end := s.off, last.end
	e.workers.Go(func() { e.preallocate(f, off, end, ops) })
	return nil
}

func (e *Engine) preallocate(f *File, off, end int64, ops []*Op) {
	// A failure only costs speed. If the disk is full, the writes say where.
	_ = sysio.Allocate(f.fd, off, end-off)
	e.mu.Lock()
	defer e.unlock()
	e.allocating = false
	f.inode.covered = max(f.inode.covered, end)
	for _, op := range ops {
		op.pending--
		e.endIfIdle(op)
	}
}
