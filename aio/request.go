package aio

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"syscall"
	"time"

	"github.com/nvmeaio/nvmeaio/internal/extent"
	"github.com/nvmeaio/nvmeaio/internal/logs"
	"github.com/nvmeaio/nvmeaio/internal/pinned"
	"github.com/nvmeaio/nvmeaio/internal/sysio"
	"github.com/nvmeaio/nvmeaio/pinmem"
)

// A request that gets nowhere is repeated this often, at first at once and
// then with growing pauses, for about two seconds in all.
const (
	maxStalls   = 100
	quickStalls = 4
	stallPause  = 400 * time.Microsecond
)

// A segment is the part of one op that a request carries.
type segment struct {
	op       *Op
	off, end int64
	copyErr  error
}

// A request is one contiguous transfer for the kernel. It has one owner at a
// time: a queue, a lane or a copier.
type request struct {
	link     link[request]
	file     *File
	write    bool
	route    route
	segments []segment
	off, end int64 // the range of the file, rounded out if it is a staged read
	need     int64 // the end of the last segment
	pos      int64 // everything below has moved
	stalls   int
	clip     int64          // if not 0, the next attempt ends here
	slot     *pinmem.Buffer // staging memory
	stagedBy *flow          // the one that counts slot
	flow     *flow          // the one that counts r while it is in a lane
	minority minority

	// One attempt, from pos to end.
	fd      int
	direct  bool
	clipped bool
	bufs    [][]byte
	region  *pinned.Region // holds bufs[0], if that is all and is pinned
	started time.Time      // only for Config.OnRequest
	sent    time.Duration  // by the clock of Times
	n       int
	err     error
	again   bool
}

// begin sets up the next attempt.
func (r *request) begin() {
	f := r.file
	r.fd, r.direct = f.fd, f.direct.Load()
	if r.route&viaCache != 0 && r.direct {
		r.fd, r.direct = f.bufferedFD, false
	}
	r.n, r.err, r.again, r.region = 0, nil, false, nil
	r.bufs = r.bufs[:0]

	end := cmp.Or(r.clip, r.end)
	r.clipped, r.clip = r.clip != 0, 0

	var lease *pinned.Lease
	if r.slot != nil {
		p := r.slot.Bytes()[r.pos-r.off : end-r.off]
		r.bufs = append(r.bufs, p)
		lease = pinned.Acquire(p)
		lease.Release() // the engine keeps its staging memory until the lanes are gone
	} else {
		for _, s := range r.segments {
			if s.end > r.pos && s.off < end {
				r.addMemory(s.op.memory(max(s.off, r.pos), min(s.end, end)))
				lease = s.op.lease
			}
		}
	}
	if lease != nil && len(r.bufs) == 1 {
		r.region = lease.Region
	}

	e := f.engine
	if e.config.OnRequest != nil {
		r.started = time.Now()
	}
	if e.hooks.before != nil {
		e.hooks.before(r)
	}
}

// addMemory appends p, joined to the last piece if they are slices of one array.
func (r *request) addMemory(p []byte) {
	if n := len(r.bufs); n > 0 {
		if last := r.bufs[n-1]; cap(last)-len(last) >= len(p) && &last[:len(last)+1][len(last)] == &p[0] {
			r.bufs[n-1] = last[:len(last)+len(p)]
			return
		}
	}
	r.bufs = append(r.bufs, p)
}

// transfer makes the attempt with a blocking system call.
func (r *request) transfer() {
	e := r.file.engine
	if e.hooks.transfer != nil {
		e.hooks.transfer(r)
	}
	e.submissions.Add(1)
	r.n, r.err = sysio.Transfer(r.fd, r.write, r.bufs, r.pos)
}

// judge checks the result of an attempt. It leaves r complete, failed with
// r.err at r.pos, or to be tried again.
func (r *request) judge() {
	f, e := r.file, r.file.engine
	if e.hooks.after != nil {
		e.hooks.after(r)
	}
	if r.err != nil {
		r.judgeError()
		if r.err != nil && len(r.segments) > 1 {
			r.logRetry("aio: repeating the ops of a failed request one by one", r.err)
		}
		return
	}
	if r.n > 0 {
		if r.direct && !f.proven.Load() {
			f.proven.Store(true)
		}
		if e.config.OnRequest != nil {
			e.config.OnRequest(r.write, r.n, time.Since(r.started))
		}
	}
	reached := r.pos + int64(r.n)
	switch {
	case reached >= r.need:
		r.pos = r.need
		return
	case !r.write && (r.n == 0 || f.endsBy(reached)):
		r.pos, r.err = reached, io.EOF
		return
	case r.direct:
		reached = extent.RoundDown(reached, f.align)
	}
	switch {
	case reached > r.pos:
		r.pos, r.stalls, r.again = reached, 0, true
		if !r.clipped {
			r.logRetry("aio: resuming a request", errShortTransfer)
		}
	case r.hitSizeLimit():
		r.err = syscall.EFBIG
	default:
		r.stall(io.ErrNoProgress)
	}
}

func (r *request) judgeError() {
	var errno syscall.Errno
	errors.As(r.err, &errno)
	switch {
	case errno == syscall.EAGAIN, errno == syscall.EINTR, errno == syscall.EBUSY,
		errno == syscall.ECANCELED: // we cancel nothing: the kernel could not start a worker
		r.stall(errno)
	case errno == syscall.EIO && r.direct && !r.write && !r.clipped:
		r.clipToFile()
	case errno != syscall.EINVAL || !r.direct:
	case r.hitSizeLimit(): // the kernel cut the write to an unaligned length, then refused that
		r.err = syscall.EFBIG
	case !r.file.proven.Load():
		r.err = r.file.fallBack(fmt.Errorf("the first direct transfer was refused: %w", errno))
		r.again = r.err == nil
	}
}

// clipToFile repeats a failed read without its part beyond the end of the file,
// if it has one. XFS reserves blocks there after a buffered write, and fails a
// direct read that touches them.
func (r *request) clipToFile() {
	info, err := sysio.Stat(r.fd)
	end := extent.RoundUp(info.Size, cmp.Or(int64(info.OffsetAlign), r.file.align))
	if err == nil && r.pos < end && end < r.end {
		r.logRetry("aio: repeating a read without its part beyond the end of the file", r.err)
		r.clip, r.err, r.again = end, nil, true
	}
}

func (r *request) hitSizeLimit() bool { return r.write && sysio.BeyondSizeLimit(r.end) }

func (r *request) stall(cause error) {
	if r.stalls++; r.stalls > maxStalls {
		r.err = fmt.Errorf("no progress in %d tries: %w", maxStalls, cause)
		return
	}
	r.logRetry("aio: repeating a request", cause)
	r.err, r.again = nil, true
}

var errShortTransfer = errors.New("the kernel moved only a part of it")

func (r *request) logRetry(message string, cause error) {
	if log := r.file.engine.log; log != nil {
		log.Warn(message, slog.String("file", r.file.name), slog.Int64("offset", r.pos), slog.Bool("write", r.write), logs.Reason(cause))
	}
}

// complete moves on a request that judge has seen.
func (e *Engine) complete(r *request) {
	e.stats.Requests++
	switch {
	case r.again:
		e.stats.Retries++
		if r.stalls <= quickStalls {
			e.queueRequest(r)
			return
		}
		time.AfterFunc(time.Duration(r.stalls)*stallPause, func() {
			e.mu.Lock()
			defer e.unlock()
			e.queueRequest(r)
		})
	case r.slot != nil && !r.write && r.pos > r.off:
		e.staging.copiersOf(r.segments[0].op).queueCopy(r)
	default:
		e.credit(r)
	}
}

// credit gives each op its share of a finished request.
func (e *Engine) credit(r *request) {
	for _, s := range r.segments {
		op, pos := s.op, min(max(r.pos, s.off), s.end)
		switch {
		case s.copyErr != nil:
			pos = s.off
			op.fail(pos, s.copyErr)
		case pos == s.end:
		case len(r.segments) > 1 && !errors.Is(r.err, io.EOF):
			// The fault may be a neighbour's, so the op gets a try of its own.
			e.stats.Retries++
			e.enqueue(op, pos, s.end, r.route|alone)
		default:
			op.fail(pos, r.err)
		}
		if r.slot != nil {
			e.stats.StagedBytes += pos - s.off
		}
		op.pending--
		e.endIfIdle(op)
	}
	if r.slot != nil {
		r.stagedBy.slots--
		e.staging.release(r)
	}
	clear(r.segments)
	clear(r.bufs[:cap(r.bufs)])
	r.file, r.slot, r.region, r.flow, r.stagedBy = nil, nil, nil, nil, nil
	e.spare.pushFront(&r.link, r)
}
