package aio

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/nvmeaio/nvmeaio/internal/logs"
	"github.com/nvmeaio/nvmeaio/internal/sysio"
)

// An Engine runs ops. It is safe for concurrent use, and one is enough for a
// whole program. It holds threads and memory until Close, and a caller's
// buffer only for as long as [Op] says.
type Engine struct {
	config            Config
	depth, queueBytes limit // of each lane
	hooks             hooks
	log               *logs.Logger // never called under mu
	newDriver         func(*lane) (driver, error)
	workers           sync.WaitGroup
	closing           sync.Once

	submissions, registeredBytes atomic.Int64
	loggedUnlocked               atomic.Bool

	// driveMu comes before mu, and is held while a drive is found or started.
	driveMu    sync.Mutex
	driveLimit int
	drives     []*drive // changed under both mutexes

	// mu guards the rest, and the scheduling state of every op, file and lane.
	// No transfer or copy happens under it.
	mu         sync.Mutex
	drained    sync.Cond // signalled when a closing file or engine loses its last user
	open       bool      // takes new work
	users      int       // unfinished ops and file calls
	sequence   uint64
	files      map[*File]struct{}
	inodes     map[sysio.FileID]*inode
	splitSizes map[uint64]int64 // by device; nil unless File.heapBlockSize may differ

	spare    list[request]
	staging  staging
	inFlight int // requests in the lanes
	inline   int // requests that callers run on their own threads

	status Status
	stats  Stats
	times  Times
}

// hooks let tests play a kernel that is not at hand.
type hooks struct {
	describe      func(*sysio.FileInfo)
	before, after func(*request)
	transfer      func(*request) // on the thread that makes a blocking call
	sync          func() error
	preallocate   func(*File)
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
		depth:      limit{most: int64(config.QueueDepth)},
		queueBytes: limit{most: math.MaxInt64},
		driveLimit: min(maxDrives, maxLanes/config.Parallelism),
		hooks:      h,
		log:        logs.New(config.Logger),
		open:       true,
		files:      make(map[*File]struct{}),
		inodes:     make(map[sysio.FileID]*inode),
	}
	// Defaults adapt to the work; what the caller has set is followed exactly.
	if asked.QueueDepth == 0 {
		e.depth, e.queueBytes = withReserve(defaultQueueDepth), withReserve(defaultQueueBytes)
	}
	if asked.BlockSize == 0 {
		e.splitSizes = make(map[uint64]int64)
	}
	e.drained.L = &e.mu
	e.staging.init(e)

	reason := "the pool backend was asked for"
	if config.Backend != Pool {
		e.status.Backend, e.newDriver = IOURing, newRing
		if _, err = e.addDrive(); err == nil {
			return e, nil
		}
		err = fmt.Errorf("io_uring is not available: %w", err)
		if config.Backend == IOURing {
			return nil, fmt.Errorf("aio: %w", err)
		}
		reason = err.Error()
		e.log.Warn("aio: using the thread pool instead of io_uring", logs.Reason(err))
	}
	e.status, e.newDriver = Status{Backend: Pool, BackendReason: reason}, newThreadPool
	if _, err := e.addDrive(); err != nil {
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
		for _, d := range e.drives {
			d.stop()
		}
		e.workers.Wait()
		err = errors.Join(err, e.closeStaging())
	})
	return err
}

// unlock ends a change to the scheduling state: it starts whatever the change
// made possible, and releases mu.
func (e *Engine) unlock() {
	e.stage()
	for _, d := range e.drives {
		d.wakeLane()
	}
	e.mu.Unlock()
}
