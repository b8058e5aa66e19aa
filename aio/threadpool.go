package aio

import "sync"

// maxPoolThreads bounds the blocking calls of one lane, as each takes a thread.
const maxPoolThreads = 32

// threadPool is the driver of the Pool backend.
type threadPool struct {
	todo, done chan *request // each has room for a full queue, so sending never blocks
	alarm      chan struct{}
	workers    sync.WaitGroup
	started    int
	inFlight   int
}

func newThreadPool(l *lane) (driver, error) {
	depth := l.engine.config.QueueDepth
	return &threadPool{
		todo:  make(chan *request, depth),
		done:  make(chan *request, depth),
		alarm: make(chan struct{}, 1),
	}, nil
}

func (p *threadPool) start(r *request) {
	if p.inFlight++; p.started < min(p.inFlight, maxPoolThreads) {
		p.started++
		p.workers.Go(p.work)
	}
	p.todo <- r
}

func (p *threadPool) work() {
	for r := range p.todo {
		r.transfer()
		p.done <- r
	}
}

func (p *threadPool) wait(_ int, done []*request) []*request {
	select {
	case r := <-p.done:
		done = append(done, r)
	case <-p.alarm:
	}
	for range len(p.done) {
		done = append(done, <-p.done)
	}
	p.inFlight -= len(done)
	return done
}

func (p *threadPool) wake() {
	select {
	case p.alarm <- struct{}{}:
	default:
	}
}

func (p *threadPool) tidy() {}

func (p *threadPool) close() {
	close(p.todo)
	p.workers.Wait()
}
