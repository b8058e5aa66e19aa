package aio

import (
	"cmp"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/nvmeaio/nvmeaio/internal/extent"
)

// A Backend is a way to hand requests to the kernel.
type Backend string

// The backends. Both give the same results.
const (
	Auto    Backend = "auto"     // IOURing where it works, else Pool
	IOURing Backend = "io_uring" // one ring and one thread per unit of Parallelism
	Pool    Backend = "pool"     // pread and pwrite on up to 36 threads per unit of Parallelism
)

const (
	defaultBlockSize   = 2 << 20
	defaultQueueDepth  = 256
	defaultStagingSize = 64 << 20
	// The default depth is for small requests. So many large ones would only
	// make other work and cancellation wait longer.
	defaultQueueBytes = 256 << 20

	maxBlockSize   = 1 << 30 // one request moves less than 2 GiB
	maxQueueDepth  = 1 << 14
	maxParallelism = 128
	maxStagingSize = 1 << 34
)

// Config holds the settings of an Engine. The zero Config is fast and safe.
type Config struct {
	// Backend defaults to the environment variable NVMEAIO_BACKEND, and
	// without that to Auto.
	Backend Backend

	// BlockSize is the most that one kernel request moves. Larger ops are cut
	// to it and small neighbours merge up to it. It is rounded up to 4 KiB,
	// or to a file's larger alignment. The limit is 1 GiB. The default
	// is 2 MiB, or slightly less where that suits the disk.
	BlockSize int

	// QueueDepth is the most requests that one queue has in flight. The
	// limit is 16384. The default is 256, or fewer once they hold 256 MiB,
	// and half as much again for work that would else wait behind them.
	QueueDepth int

	// Parallelism is the number of queues for each device. They share its work
	// block by block. The default is 1 and the limit 128. An engine has at most 256
	// queues, so with many for each, several devices share theirs.
	Parallelism int

	// SingleSubmit spends one system call on each request instead of one on
	// each batch. The Pool backend always does.
	SingleSubmit bool

	// Lockstep makes a queue wait for all its requests before it takes more,
	// instead of replacing each as it ends.
	Lockstep bool

	// StagingSize bounds the pinned memory through which misaligned and device
	// memory streams. It is allocated as needed. The default is 64 MiB, and
	// the least that takes effect is 64 KiB. On a disk that is slow for memory in
	// small pieces, large transfers of such memory stream through it too.
	StagingSize int

	// RequireDirect turns the fallback to buffered I/O into an error that
	// matches ErrNoDirect.
	RequireDirect bool

	// OnRequest, if set, is told of each kernel request that moved bytes. It
	// is called concurrently, holds up the queue, and must not use the engine.
	OnRequest func(write bool, bytes int, latency time.Duration)

	// Logger, if set, gets warnings of fallbacks and retries, up to 10 of a kind
	// in a minute from each engine. Its handler holds up the queue, and must not use the engine.
	Logger *slog.Logger
}

// resolve checks c and fills in the defaults.
func (c Config) resolve() (Config, error) {
	source := "Backend"
	if c.Backend == "" {
		source = "NVMEAIO_BACKEND"
		c.Backend = cmp.Or(Backend(os.Getenv(source)), Auto)
	}
	if c.Backend != Auto && c.Backend != IOURing && c.Backend != Pool {
		return c, fmt.Errorf("aio: %s is %q; want auto, io_uring or pool", source, c.Backend)
	}
	for _, s := range []struct {
		name            string
		value           *int
		fallback, limit int
	}{
		{"BlockSize", &c.BlockSize, defaultBlockSize, maxBlockSize},
		{"QueueDepth", &c.QueueDepth, defaultQueueDepth, maxQueueDepth},
		{"Parallelism", &c.Parallelism, 1, maxParallelism},
		{"StagingSize", &c.StagingSize, defaultStagingSize, maxStagingSize},
	} {
		if *s.value < 0 || *s.value > s.limit {
			return c, fmt.Errorf("aio: %s is %d; want 1 to %d, or 0 for the default", s.name, *s.value, s.limit)
		}
		*s.value = cmp.Or(*s.value, s.fallback)
	}
	c.BlockSize = extent.RoundUp(c.BlockSize, minAlign)
	return c, nil
}
