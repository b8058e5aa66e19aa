package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/internal/size"
)

// IOOptions configure [IO]. Errors name them by ds_io's flags.
type IOOptions struct {
	// Workers run side by side. None is one, in the current folder.
	Workers []Worker
	// Size is the bytes in each op of each worker. It has no default.
	Size int64
	// Read times reads instead of writes.
	Read bool
	// Setting configures each worker's handle. ds_io's default also has OverlapEvents.
	Setting Setting
	// Backend is as in [aio.Config].
	Backend aio.Backend
	// Loops is the number of timed ops. 0 is 3.
	Loops int
	// WarmupLoops is the number of untimed ops before them.
	WarmupLoops int
	// IncludeWarmup times the warm-up ops too.
	IncludeWarmup bool
	// FilePerLoop gives each op a file of its own.
	FilePerLoop bool
	// HandlePerLoop gives each op a new handle, and times its start too.
	HandlePerLoop bool
	// Validate checks every byte after each op, outside the timed work.
	Validate bool
	// GPU puts each worker's buffer on its accelerator.
	GPU bool
	// Progress is as in [Options].
	Progress func(step string, done float64)
}

// An IOReport is the result of [IO].
type IOReport struct {
	Workers []Setup `json:"workers"`
	Read    bool    `json:"read"`
	Loops   int     `json:"loops"` // the timed ones
	Bytes   int64   `json:"bytes"` // of all workers in those loops
	// Validated says whether the run checked the bytes. A wrong one is an error, with no report.
	Validated bool `json:"validated"`
	// TaskSeconds is the sum of the ops of the slowest worker.
	TaskSeconds float64 `json:"task_seconds"`
	// E2ESeconds also has the waits for the other workers after each op.
	E2ESeconds float64 `json:"e2e_seconds"`
	// The speeds are Bytes over those times.
	TaskBytesPerSecond float64 `json:"task_bytes_per_second"`
	E2EBytesPerSecond  float64 `json:"e2e_bytes_per_second"`
}

// IO does what DeepSpeed's ds_io does: it times whole-buffer ops of a [handle.Handle].
// A failed validation is an error that matches [ErrMismatch].
func IO(ctx context.Context, opts IOOptions) (report *IOReport, err error) {
	if len(opts.Workers) == 0 {
		opts.Workers = []Worker{{}}
	}
	opts.Loops = cmp.Or(opts.Loops, 3)
	opts.Setting, err = opts.Setting.resolve(len(opts.Workers))
	if err := cmp.Or(err, checkCount("--loops", opts.Loops, maxLoops), checkCount("--warmup_loops", opts.WarmupLoops, maxLoops)); err != nil {
		return nil, err
	}
	plan := crewPlan{workers: opts.Workers, size: opts.Size, files: 1, gpu: opts.GPU, backend: opts.Backend}
	if opts.FilePerLoop {
		plan.files = opts.WarmupLoops + opts.Loops
	}
	c, err := plan.hire()
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, c.close()) }()
	if opts.Progress == nil {
		opts.Progress = func(string, float64) {}
	}
	if err := opts.prepare(ctx, c, plan.files); err != nil {
		return nil, err
	}

	var all sample
	tasks := make([]time.Duration, len(c.workers))
	for loop := range opts.WarmupLoops + opts.Loops {
		if loop == opts.WarmupLoops && !opts.IncludeWarmup {
			all = sample{}
			clear(tasks)
		}
		c.pick(loop % plan.files)
		if err := opts.loop(ctx, c, float64(loop)/float64(opts.WarmupLoops+opts.Loops), &all, tasks); err != nil {
			return nil, err
		}
		all.ops++
	}
	task, e2e := slices.Max(tasks).Seconds(), all.elapsed.Seconds()
	return &IOReport{
		Workers: c.setups(opts.Setting), Read: opts.Read, Loops: int(all.ops), Bytes: all.bytes, Validated: opts.Validate,
		TaskSeconds: task, TaskBytesPerSecond: quotient(float64(all.bytes), task),
		E2ESeconds: e2e, E2EBytesPerSecond: quotient(float64(all.bytes), e2e),
	}, nil
}

func (o IOOptions) prepare(ctx context.Context, c *crew, files int) error {
	o.Progress("preparing", 0)
	if err := c.use(o.Setting); err != nil {
		return err
	}
	if err := c.fill(ctx); err != nil || !o.Read {
		return err
	}
	for n := range files {
		c.pick(n)
		if err := c.lay(ctx); err != nil {
			return err
		}
	}
	return nil
}

// loop is one op of each worker, and its validation.
func (o IOOptions) loop(ctx context.Context, c *crew, done float64, all *sample, tasks []time.Duration) error {
	step, before, after := "writing", c.fill, c.readBack // new data, or a lost write would pass
	if o.Read {
		step, before, after = "reading", c.wipe, c.verify
	}
	o.Progress(step, done)
	if o.Validate {
		if err := before(ctx); err != nil {
			return err
		}
	}
	if o.HandlePerLoop {
		start := all.elapsed
		if err := all.time(func() error { return c.use(o.Setting) }); err != nil {
			return err
		}
		for i := range tasks {
			tasks[i] += (all.elapsed - start) / time.Duration(len(tasks))
		}
	}
	if err := c.pass(ctx, !o.Read, all, tasks); err != nil || !o.Validate {
		return err
	}
	o.Progress("validating", done)
	return after(ctx)
}

// String returns the report for people. It ends with the four lines of ds_io, whose GB is a GiB.
func (r *IOReport) String() string {
	var b strings.Builder
	describeSetups(&b, r.Workers)
	fmt.Fprintf(&b, "timed    %s in %s of %s", size.Format(r.Bytes), plural(r.Loops, "loop"), plural(len(r.Workers), "worker"))
	if r.Validated {
		b.WriteString(", every byte verified")
	}
	b.WriteString("\n\n")
	op := "Write"
	if r.Read {
		op = "Read"
	}
	lines := func(name string, seconds float64) {
		fmt.Fprintf(&b, "%s %s Latency = %s sec\n", name, op, unrounded(seconds))
		fmt.Fprintf(&b, "%s %s Speed = %s GB/sec\n", name, op, unrounded(quotient(float64(r.Bytes)/gib, seconds)))
	}
	lines("Task", r.TaskSeconds)
	lines("E2E", r.E2ESeconds)
	return b.String()
}
