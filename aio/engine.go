package aio

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/nvmeaio/nvmeaio/internal/sysio"
)

// An Engine runs ops. It is safe for concurrent use, and one is enough for a
// whole program. It holds threads and memory until Close, and a caller's
// buffer only for as long as [Op] says.
type Engine struct {
	config     Config
	queueBytes int64 // a queue takes no more requests once it holds this much
	hooks      hooks
	workers    sync.WaitGroup
	closing    sync.Once

	submissions, registeredBytes atomic.Int64

	// mu guards the rest, and the scheduling state of every op, file and lane.
	// No transfer or copy happens under it.
	mu         sync.Mutex
	drained    sync.Cond // signalled when a closing file or engine loses its last user
	open       bool      // takes new work
	stopping   bool      // lanes are to exit
	users      int       // unfinished ops and file calls
	sequence   uint64
	files      map[*File]struct{}
	inodes     map[sysio.FileID]*inode
	splitSizes map[uint64]int64 // by device; nil unless File.heapBlockSize may differ
	lanes      []*lane

	unstaged   list[span]    // work for the kernel on the caller's memory
	ready      list[request] // requests that have their staging memory, or repeat
	spare      list[request]
	staging    staging
	inFlight   int
	allocating bool // a preallocation is running

	status Status
	stats  Stats
}

// hooks let tests play a kernel that is not at hand.
type hooks struct {
	describe      func(*sysio.FileInfo)
	before, after func(*request)
	sync          func() error
}

// New starts an engine.
func New(config Config) (*Engine, error) { return newEngine(config, hooks{}) }

func newEngine(config Config, h hooks) (*Engine, error) {
	if err := sysio.Supported(); err != nil {
		return nil, fmt.Errorf("aio: %w", err)
	}
	asked := config
	config, err := config.resolve()
	if err != nil {
		return nil, err
	}
	e := &Engine{
		config:     config,
		queueBytes: math.MaxInt64,
		hooks:      h,
		open:       true,
		files:      make(map[*File]struct{}),
		inodes:     make(map[sysio.FileID]*inode),
	}
	// Defaults adapt to the work; what the caller has set is followed exactly.
	if asked.QueueDepth == 0 {
		e.queueBytes = defaultQueueBytes
	}
	if asked.BlockSize == 0 {
		e.splitSizes = make(map[uint64]int64)
	}
	e.drained.L = &e.mu
	e.staging.init(e)

	reason := "the pool backend was asked for"
	if config.Backend != Pool {
		e.status.Backend = IOURing
		if err = e.startLanes(newRing); err == nil {
			return e, nil
		}
		err = fmt.Errorf("io_uring is not available: %w", err)
		if config.Backend == IOURing {
			return nil, fmt.Errorf("aio: %w", err)
		}
		reason = err.Error()
	}
	e.status = Status{Backend: Pool, BackendReason: reason}
	if err := e.startLanes(newThreadPool); err != nil {
		return nil, fmt.Errorf("aio: %w", err)
	}
	return e, nil
}

// Config returns the engine's settings, with the defaults filled in.
func (e *Engine) Config() Config { return e.config }

// Close refuses new work, waits for all submitted ops, closes the files that
// are still open and frees the engine's threads and memory. To end ops sooner,
// cancel their context first. Later calls wait for the first and return nil.
func (e *Engine) Close() (err error) {
	e.closing.Do(func() {
		e.mu.Lock()
		e.open = false
		for e.users > 0 {
			e.drained.Wait()
		}
		files := slices.Collect(maps.Keys(e.files))
		e.mu.Unlock()

		for _, f := range files {
			_, closeErr := f.close()
			err = errors.Join(err, closeErr)
		}
		e.stopLanes()
		err = errors.Join(err, e.closeStaging())
	})
	return err
}

// unlock ends a change to the scheduling state: it starts whatever the change
// made possible, and releases mu.
func (e *Engine) unlock() {
	e.stage()
	if e.hasWork() {
		e.wakeLane()
	}
	e.mu.Unlock()
}
