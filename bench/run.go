package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"github.com/nvmeaio/nvmeaio/aio"
)

const (
	defaultSize = gib
	maxWindow   = gib // a larger file moves in pieces, through one buffer

	// A run that chooses its own size and loops is bounded in time, and in wear on a fast drive.
	autoLoops = 10
	autoTime  = 13 * time.Second
	autoPass  = 2 * time.Second // one write of the file should take no longer
	probeSize = 16 * mib
)

// Options configure [Run]. The zero value measures the current folder within about 15 seconds.
type Options struct {
	// Folder holds the temporary file. "" is the current folder.
	Folder string
	// Size is the file's length in bytes. 0 is 1 GiB, or less on a slow disk.
	Size int64
	// Loops is how often the file is written and read back, after one untimed write.
	// 0 is as often as fits into the time, at most 10.
	Loops int
	// Device is "ascend:N" or "cuda:N" to write from and read into that device's
	// memory, through the copy hook. "" is pinned host memory.
	Device string
	// Engine configures the engine under test.
	Engine aio.Config
	// Progress, if set, is told the next step and the share of the run that is done.
	// It is called on Run's goroutine, outside the timed work.
	Progress func(step string, done float64)
}

// Run writes a temporary file through the engine, reads it back and checks every byte.
// If a byte is wrong, it returns both the report so far and an error that matches [ErrMismatch].
func Run(ctx context.Context, opts Options) (*Report, error) {
	if opts.Size < 0 || opts.Loops < 0 {
		return nil, fmt.Errorf("size %d and loops %d must not be negative", opts.Size, opts.Loops)
	}
	dir, err := openFolder(opts.Folder)
	if err != nil {
		return nil, err
	}
	r := &runner{opts: opts, size: cmp.Or(opts.Size, defaultSize), start: time.Now()}
	if err := dir.require(1, r.size); err != nil {
		return nil, err
	}

	config := opts.Engine
	config.OnRequest = r.observe
	engine, err := aio.New(config)
	if err != nil {
		return nil, err
	}
	defer engine.Close()
	if r.raw, err = dir.create(); err != nil {
		return nil, err
	}
	defer r.raw.Close()
	if r.file, err = engine.NewFile(r.raw); err != nil {
		return nil, err
	}
	defer r.file.Close()
	if r.window, err = openWindow(opts.Device, r.size); err != nil {
		return nil, err
	}
	r.engine = engine

	var report *Report
	if err = r.measure(ctx); err == nil || errors.Is(err, ErrMismatch) {
		report = &Report{
			Setup:    r.window.setup(dir, r.size, engine, r.file),
			Loops:    r.loops,
			Verified: err == nil,
			Write:    r.writes.result(),
			Read:     r.reads.result(),
		}
	}
	return report, errors.Join(err, r.window.close())
}

// A runner is the state of one Run.
type runner struct {
	opts   Options
	size   int64
	start  time.Time
	engine *aio.Engine
	raw    *os.File
	file   *aio.File
	window window

	loops         int     // timed loops begun
	moved         float64 // bytes, for the progress
	reads, writes tally
	timing        atomic.Pointer[tally] // takes the requests in flight
}

// A tally adds up one direction.
type tally struct {
	sample
	latency histogram
}

func (t *tally) result() Direction {
	return Direction{
		Bytes:            t.bytes,
		Seconds:          t.elapsed.Seconds(),
		BytesPerSecond:   t.bytesPerSecond(),
		IOPS:             quotient(float64(t.latency.count()), t.elapsed.Seconds()),
		LatencyP50:       t.latency.quantile(0.5),
		LatencyP99:       t.latency.quantile(0.99),
		CPUSecondsPerGiB: t.cpuPerGiB(),
	}
}

func (r *runner) observe(write bool, bytes int, latency time.Duration) {
	if t := r.timing.Load(); t != nil {
		t.latency.add(latency)
	}
	if r.opts.Engine.OnRequest != nil {
		r.opts.Engine.OnRequest(write, bytes, latency)
	}
}

func (r *runner) measure(ctx context.Context) error {
	if r.opts.Size == 0 {
		var probe tally
		if err := r.write(ctx, "warming up", newPattern(), probeSize, &probe); err != nil {
			return err
		}
		r.size = sizeForSpeed(probe.bytesPerSecond())
	}
	// The first write allocates the file's blocks, so every timed one is an overwrite.
	if err := r.write(ctx, "warming up", newPattern(), r.size, new(tally)); err != nil {
		return err
	}
	for r.loops < cmp.Or(r.opts.Loops, autoLoops) {
		r.loops++
		began, data := time.Now(), newPattern()
		if err := r.write(ctx, "writing", data, r.size, &r.writes); err != nil {
			return err
		}
		if err := r.readBack(ctx, data); err != nil {
			return err
		}
		if r.opts.Loops == 0 && time.Since(r.start)+time.Since(began) > autoTime {
			break
		}
	}
	return nil
}

// sizeForSpeed halves the default size until a disk of that speed writes it in autoPass.
func sizeForSpeed(bytesPerSecond float64) int64 {
	n := int64(defaultSize)
	for n > probeSize && float64(n) > bytesPerSecond*autoPass.Seconds() {
		n /= 2
	}
	return n
}

// write sets the file's first n bytes to data.
func (r *runner) write(ctx context.Context, step string, data pattern, n int64, t *tally) error {
	for off := int64(0); off < n; off += r.window.size() {
		r.progress(step)
		piece := min(r.window.size(), n-off)
		op, err := r.window.write(r.file, data, off, piece)
		if err != nil {
			return err
		}
		if err := r.do(ctx, op, piece, t); err != nil {
			return err
		}
	}
	if r.file.Mode().Direct {
		return nil
	}
	// Without these two, buffered I/O would show the speed of the page cache.
	if err := t.time(r.file.Sync); err != nil {
		return err
	}
	return dropCache(r.raw)
}

func (r *runner) readBack(ctx context.Context, data pattern) error {
	for off := int64(0); off < r.size; off += r.window.size() {
		r.progress("reading")
		piece := min(r.window.size(), r.size-off)
		op, err := r.window.read(r.file, off, piece)
		if err != nil {
			return err
		}
		if err := r.do(ctx, op, piece, &r.reads); err != nil {
			return err
		}
		if err := r.window.verify(data, off, piece); err != nil {
			return err
		}
	}
	return nil
}

// do runs an op of n bytes and charges it to t.
func (r *runner) do(ctx context.Context, op *aio.Op, n int64, t *tally) error {
	r.timing.Store(t)
	t.bytes += n
	r.moved += float64(n)
	return t.time(func() error { return r.engine.Do(ctx, op) })
}

func (r *runner) progress(step string) {
	if r.opts.Progress == nil {
		return
	}
	done := r.moved / (float64(r.size) * (1 + 2*float64(cmp.Or(r.opts.Loops, autoLoops))))
	if r.opts.Loops == 0 {
		done = max(done, time.Since(r.start).Seconds()/autoTime.Seconds())
	}
	r.opts.Progress(step, min(done, 1))
}
