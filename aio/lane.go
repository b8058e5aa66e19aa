package aio

import "github.com/nvmeaio/nvmeaio/internal/timing"

// A driver is the part of a backend that talks to the kernel. Only wake and
// interrupt may be called from outside its lane's goroutine.
type driver interface {
	// start takes a request that begin has set up.
	start(r *request)
	// wait sends the started requests on their way. It returns when about n
	// have ended, with the ended ones appended to done.
	wait(n int, done []*request) []*request
	// wake ends a wait for one request, and counts as one in a wait for more.
	wake()
	// interrupt ends a wait for more than one that has begun.
	interrupt()
	// tidy does housekeeping between requests.
	tidy()
	close()
}

// A lane is one queue: a goroutine that keeps its driver supplied.
type lane struct {
	engine *Engine
	drive  *drive
	driver driver
	alarm  chan struct{}

	// Guarded by the engine's mutex.
	requests [classes]list[request] // in flight, oldest first
	counts   [classes]int
	load     load
	asleep   bool // would take more work, but has to be told of it
	patient  bool // the same, but waits for several completions
}

// A limit bounds what is in flight. Beyond it lies a reserve for flows that hold
// little, so that they need not wait for a large or stalled one to make room.
type limit struct{ most, reserve int64 }

// withReserve returns a limit of n with half as much again in reserve.
func withReserve(n int64) limit { return limit{n, n / 2} }

// admits reports whether a flow that holds own of the total may add to it.
func (l limit) admits(total, own int64) bool {
	return total < l.most || own < l.reserve/2 && total < l.most+l.reserve
}

// capacity returns the most requests that a lane can have in flight.
func (e *Engine) capacity() int { return int(e.depth.most + e.depth.reserve) }

// wake needs the engine's mutex.
func (l *lane) wake() {
	if !l.asleep {
		return
	}
	l.asleep = false
	if l.load.requests > 0 {
		l.driver.wake()
	} else {
		l.alarm <- struct{}{}
	}
}

func (l *lane) run() {
	e := l.engine
	var batch, done []*request
	for {
		e.mu.Lock()
		l.asleep, l.patient = false, false
		now := timing.Now()
		for _, r := range done {
			e.timeEnd(r, now)
			r.link.remove()
			l.count(r, -1)
			e.complete(r)
		}
		if l.drive.stopping {
			e.mu.Unlock()
			return
		}
		e.stage()
		batch = l.fill(batch[:0])
		for _, r := range batch {
			e.timeStart(r, now)
		}
		patience := l.patience()
		l.asleep = patience == 0 || !e.config.Lockstep && l.admits(load{})
		l.patient = l.asleep && patience > 1
		e.unlock()

		l.driver.tidy()
		if done = done[:0]; patience == 0 {
			<-l.alarm // parks without holding a processor, unlike a system call
			continue
		}
		for _, r := range batch {
			r.begin()
			l.driver.start(r)
		}
		done = l.driver.wait(patience, done)
		for _, r := range done {
			r.judge()
		}
	}
}

// admits reports whether l has room for a flow with a load of own.
func (l *lane) admits(own load) bool {
	e := l.engine
	return e.depth.admits(l.load.requests, own.requests) && e.queueBytes.admits(l.load.bytes, own.bytes)
}

// nextFlow returns the flow that l would take a request from, or nil.
func (l *lane) nextFlow() *flow {
	if !l.admits(load{}) {
		return nil
	}
	return l.drive.queue.next(func(fl *flow) bool {
		return l.admits(fl.load) && (l.nextReady(fl) != nil || fl.firstSpan() != nil)
	})
}

// nextReady holds staged requests back while the drive has its share of the
// staging memory. A device that ends its whole queue at once would otherwise
// get all of it, and the disk and the copies would take turns.
func (l *lane) nextReady(fl *flow) *request {
	r := fl.ready.front()
	if r == nil || r.slot == nil {
		return r
	}
	if window := int64(r.segments[0].op.window); window != 0 && fl.load.staged >= window {
		return nil
	}
	if !withReserve(l.engine.staging.kernelShare).admits(l.drive.load.staged, fl.load.staged) {
		return nil
	}
	return r
}

// take returns the next request of a flow that nextFlow chose. The oldest op
// goes first, so that a caller who waits in order gets each result soonest.
func (l *lane) take(fl *flow) *request {
	r, s := l.nextReady(fl), fl.firstSpan()
	if r != nil && (s == nil || r.segments[0].op.node.ID <= s.op.node.ID) {
		r.link.remove()
		fl.charge(r)
		return r
	}
	f := s.op.file
	if s.op.lease == nil && s.end-s.off > f.blockSize {
		return l.engine.cut(s, f.heapBlockSize)
	}
	return l.engine.cut(s, f.blockSize)
}

// fill takes the lane's share of the requests.
func (l *lane) fill(batch []*request) []*request {
	e := l.engine
	if e.config.Lockstep && l.load.requests > 0 {
		return batch
	}
	for range l.share() {
		fl := l.nextFlow()
		if fl == nil {
			break
		}
		r := l.take(fl)
		r.flow, r.minority = fl, l.minorityOf(fl)
		batch = append(batch, r)
		l.requests[fl.class].pushBack(&r.link, r)
		l.count(r, 1)
	}
	e.stats.MaxInFlight = max(e.stats.MaxInFlight, e.inFlight)
	return batch
}

// A minority says which kind of request has under half of what is in flight.
type minority uint8

const (
	noMinority minority = iota
	minorFlow
	minorClass
	minorities
)

func (l *lane) minorityOf(fl *flow) minority {
	switch {
	case 2*int64(l.counts[fl.class]) < l.load.requests:
		return minorClass
	case 2*fl.load.requests < l.drive.load.requests:
		return minorFlow
	}
	return noMinority
}

// count adds r to what is in flight, or with a sign of -1 takes it off.
func (l *lane) count(r *request, sign int) {
	l.engine.inFlight += sign
	l.counts[r.flow.class] += sign
	l.load.add(r, int64(sign))
	l.drive.load.add(r, int64(sign))
	r.flow.load.add(r, int64(sign))
}

// share returns how many requests to take: all that the lane has room for,
// unless that would leave other lanes idle.
func (l *lane) share() int {
	room, takers := l.engine.capacity()-int(l.load.requests), 1
	for _, other := range l.drive.lanes {
		if other != l && other.load.requests == 0 {
			takers++
		}
	}
	if takers == 1 {
		return room
	}
	return min(room, (l.drive.queue.backlog(room*takers)+takers-1)/takers)
}

// patience returns how many completions to wait for. A wake-up costs more CPU
// time than a request, so a lane sleeps through as many as it can without
// letting the device run dry or keeping a caller of any class waiting.
func (l *lane) patience() int {
	least := int(l.load.requests)
	full := l.engine.config.Lockstep || !l.admits(l.load)
	for c, count := range l.counts {
		if count == 0 {
			continue
		}
		oldest := l.requests[c].front()
		n := min(count/2, oldest.segments[0].op.pending)
		if oldest.slot != nil {
			n = min(n, count/8) // staging memory has to keep circulating
		} else if full && l.drive.queue.flows[c].front() != nil {
			n = max(n, count/4)
		}
		least = min(least, max(n, 1))
	}
	return least
}
