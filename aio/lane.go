package aio

// A driver is the part of a backend that talks to the kernel. Only wake may be
// called from outside its lane's goroutine.
type driver interface {
	// start takes a request that begin has set up.
	start(r *request)
	// wait sends the started requests on their way. It returns when about n
	// have ended or wake was called, with the ended ones appended to done.
	wait(n int, done []*request) []*request
	wake()
	// tidy does housekeeping between requests.
	tidy()
	close()
}

// A lane is one queue: a goroutine that keeps its driver supplied.
type lane struct {
	engine *Engine
	driver driver
	alarm  chan struct{}

	// Guarded by the engine's mutex.
	requests list[request] // in flight, oldest first
	inFlight int
	bytes    int64
	asleep   bool // would take more work, but has to be told of it
}

// startLanes starts all lanes or none. Each driver is made on its lane's goroutine.
func (e *Engine) startLanes(newDriver func(*lane) (driver, error)) error {
	for range e.config.Parallelism {
		l := &lane{engine: e, alarm: make(chan struct{}, 1)}
		made := make(chan error)
		e.workers.Go(func() {
			d, err := newDriver(l)
			l.driver = d
			made <- err
			if err == nil {
				l.run()
				d.close()
			}
		})
		if err := <-made; err != nil {
			e.stopLanes()
			return err
		}
		e.mu.Lock()
		e.lanes = append(e.lanes, l)
		e.mu.Unlock()
	}
	return nil
}

func (e *Engine) stopLanes() {
	e.mu.Lock()
	e.stopping = true
	for _, l := range e.lanes {
		l.wake()
	}
	e.lanes = nil
	e.mu.Unlock()
	e.workers.Wait()
	e.stopping = false
}

// wakeLane wakes one lane, which wakes the next if it leaves work over.
func (e *Engine) wakeLane() {
	var idlest *lane
	for _, l := range e.lanes {
		if l.asleep && (idlest == nil || l.inFlight < idlest.inFlight) {
			idlest = l
		}
	}
	if idlest != nil {
		idlest.wake()
	}
}

// wake needs the engine's mutex.
func (l *lane) wake() {
	if !l.asleep {
		return
	}
	l.asleep = false
	if l.inFlight > 0 {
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
		l.asleep = false
		l.inFlight -= len(done)
		e.inFlight -= len(done)
		for _, r := range done {
			r.link.remove()
			l.count(r, -1)
			e.complete(r)
		}
		if e.stopping {
			e.mu.Unlock()
			return
		}
		e.stage()
		batch = l.fill(batch[:0])
		patience := l.patience()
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

// fill takes the lane's share of the requests.
func (l *lane) fill(batch []*request) []*request {
	e := l.engine
	if e.config.Lockstep && l.inFlight > 0 {
		return batch
	}
	for n := l.share(); n > 0 && l.bytes < e.queueBytes; n-- {
		r := e.next()
		if r == nil {
			break
		}
		batch = append(batch, r)
		l.requests.pushBack(&r.link, r)
		l.inFlight++
		l.count(r, 1)
	}
	e.inFlight += len(batch)
	e.stats.MaxInFlight = max(e.stats.MaxInFlight, e.inFlight)
	room := l.inFlight < e.config.QueueDepth && l.bytes < e.queueBytes
	l.asleep = l.inFlight == 0 || room && !e.config.Lockstep
	return batch
}

// count adds r to the bytes in flight, or with a sign of -1 takes it off.
func (l *lane) count(r *request, sign int64) {
	n := sign * (r.end - r.off)
	if l.bytes += n; r.slot != nil {
		l.engine.staging.inKernel += n
	}
}

// share returns how many requests to take: all that the lane has room for,
// unless that would leave other lanes idle.
func (l *lane) share() int {
	e := l.engine
	room, takers := e.config.QueueDepth-l.inFlight, 1
	for _, other := range e.lanes {
		if other != l && other.inFlight == 0 {
			takers++
		}
	}
	if takers == 1 {
		return room
	}
	return min(room, (e.backlog(room*takers)+takers-1)/takers)
}

// patience returns how many completions to wait for. A wake-up costs more CPU
// time than a request, so a lane sleeps through as many as it can without
// letting the device run dry or keeping a caller waiting.
func (l *lane) patience() int {
	oldest := l.requests.front()
	if oldest == nil {
		return 0
	}
	n := min(l.inFlight/2, oldest.segments[0].op.pending)
	if oldest.slot != nil {
		n = min(n, l.inFlight/8) // staging memory has to keep circulating
	} else if !l.asleep && l.engine.hasWork() {
		n = max(n, l.inFlight/4)
	}
	return max(n, 1)
}
