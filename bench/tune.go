package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/nvmeaio/nvmeaio/aio"
)

const (
	defaultTuneSize   = 400 * mib
	defaultTuneTime   = 45 * time.Second
	defaultFullRounds = 5
	maxRounds         = 1000
)

// TuneOptions configure [Tune]. Errors name them by ds_nvme_tune's flags.
// The zero value searches that tool's 64 settings in the current folder.
type TuneOptions struct {
	// Workers run side by side in each trial. None is one, in the current folder.
	Workers []Worker
	// Settings are those to choose from, at most 1024; see [ReadSweep].
	Settings []Setting
	// Size is the bytes in each op of each worker. 0 is 400 MiB.
	Size int64
	// Loops is the number of ops in each direction that make a trial. 0 is 1.
	Loops int
	// NoRead and NoWrite leave a direction out.
	NoRead, NoWrite bool
	// GPU puts each worker's buffer on its accelerator.
	GPU bool
	// Backend is as in [aio.Config].
	Backend aio.Backend

	// Time is what the search aims to stay within, though it tries every setting. 0 is 45 seconds.
	Time time.Duration
	// Full replaces the search with a full sweep, which measures every setting in every round.
	Full bool
	// Check follows the choice with a full sweep, and holds the choice against that sweep's best.
	Check bool
	// Rounds is the length of a full sweep. 0 is 5.
	Rounds int

	// Start, if set, is called before the first write, with the number of
	// settings and the most bytes that all workers together may write.
	Start func(settings int, mostWritten int64)
	// Progress is as in [Options].
	Progress func(step string, done float64)
}

// Tune finds the setting with the highest sum of read and write speed, as DeepSpeed's ds_nvme_tune does.
// It drops poor settings early, repeats close ones in alternating rounds, and picks the cheapest of those that tie.
// It then checks every byte of a write and a read at that setting; a wrong one is an error that matches [ErrMismatch].
// If only the check of [TuneOptions.Check] fails or is cancelled, Tune returns the error together with the result.
func Tune(ctx context.Context, opts TuneOptions) (result *Tuning, err error) {
	if err := opts.resolve(); err != nil {
		return nil, err
	}
	c, err := crewPlan{workers: opts.Workers, size: opts.Size, files: 1, gpu: opts.GPU, backend: opts.Backend}.hire()
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, c.close()) }()
	if err := c.use(opts.Settings[0]); err != nil {
		return nil, err
	}
	t := &tuner{TuneOptions: opts, crew: c, start: time.Now()}
	if opts.Start != nil {
		opts.Start(len(opts.Settings), t.mostWritten())
	}
	return t.tune(ctx)
}

// resolve fills in the defaults and refuses what is out of range.
func (o *TuneOptions) resolve() (err error) {
	if len(o.Workers) == 0 {
		o.Workers = []Worker{{}}
	}
	o.Size, o.Loops = cmp.Or(o.Size, defaultTuneSize), cmp.Or(o.Loops, 1)
	o.Time, o.Rounds = cmp.Or(o.Time, defaultTuneTime), cmp.Or(o.Rounds, defaultFullRounds)
	switch {
	case o.NoRead && o.NoWrite:
		return errors.New("--no_read and --no_write leave nothing to measure")
	case o.Time < 0:
		return fmt.Errorf("--time is %v; it must not be negative", o.Time)
	case len(o.Settings) > maxSettings:
		return fmt.Errorf("the sweep has %d settings; want at most %d", len(o.Settings), maxSettings)
	}
	if o.Settings = slices.Clone(o.Settings); len(o.Settings) == 0 {
		if o.Settings, err = parseSweep([]byte(defaultSweep)); err != nil {
			return err
		}
	}
	for i, s := range o.Settings {
		if o.Settings[i], err = s.resolve(len(o.Workers)); err != nil {
			return fmt.Errorf("a setting of the sweep is too large: %w", err)
		}
	}
	return cmp.Or(checkCount("--loops", o.Loops, maxLoops), checkCount("--rounds", o.Rounds, maxRounds))
}

// A tuner is the state of one Tune.
type tuner struct {
	TuneOptions
	crew  *crew
	start time.Time

	trials, mostTrials int // so far and in all, for the progress
	written            int64
}

func (t *tuner) fullSweep() []stage { return []stage{{len(t.Settings), t.Rounds}} }

func (t *tuner) stages() (stages []stage, limit time.Duration) {
	if t.Full {
		return t.fullSweep(), 0
	}
	return halvingStages(len(t.Settings)), t.Time
}

func (t *tuner) checkTrials() int {
	if !t.Check {
		return 0
	}
	return countTrials(t.fullSweep()) + 2*duelRounds
}

func (t *tuner) mostWritten() int64 {
	passes := 2.0 // one lays the files out, and one verifies
	if stages, _ := t.stages(); !t.NoWrite {
		passes += float64(countTrials(stages)+t.checkTrials()) * float64(t.Loops)
	}
	return int64(min(passes*float64(t.Size)*float64(len(t.Workers)), math.MaxInt64/2))
}

func (t *tuner) tune(ctx context.Context) (*Tuning, error) {
	stages, limit := t.stages()
	t.mostTrials = countTrials(stages) + t.checkTrials()
	if err := t.rewrite(ctx, "preparing"); err != nil {
		return nil, err
	}
	s := t.newSearch(ctx, "searching")
	field, err := s.run(stages, limit)
	if err != nil {
		return nil, err
	}
	ratings := s.rate()
	ties := ratings.ties(field)
	chosen := ratings.cheapest(ties)
	result := &Tuning{Chosen: t.Settings[chosen], Points: s.points(ratings, field, ties)}

	if err := t.crew.use(result.Chosen); err != nil {
		return nil, err
	}
	if err := t.rewrite(ctx, "verifying"); err != nil {
		return nil, err
	}
	t.progress("reading back")
	if err := t.crew.readBack(ctx); err != nil {
		return nil, err
	}
	result.Workers, result.Seconds = t.crew.setups(result.Chosen), time.Since(t.start).Seconds()

	if t.Check {
		t.trials = countTrials(stages)
		result.Check, err = t.newSearch(ctx, "checking").check(chosen, t.fullSweep())
	}
	result.BytesWritten = t.written
	return result, err
}

// rewrite puts new data into the files.
func (t *tuner) rewrite(ctx context.Context, step string) error {
	t.progress(step)
	if err := t.crew.fill(ctx); err != nil {
		return err
	}
	t.written += t.Size * int64(len(t.Workers))
	return t.crew.lay(ctx)
}

func (t *tuner) newSearch(ctx context.Context, step string) *search {
	return &search{
		settings: t.Settings,
		elapsed:  func() time.Duration { return time.Since(t.start) },
		random:   rand.New(rand.NewPCG(rand.Uint64(), 0)),
		measure: func(setting int) (trial, error) {
			t.progress(step)
			t.trials++
			return t.measure(ctx, t.Settings[setting])
		},
	}
}

func (t *tuner) measure(ctx context.Context, s Setting) (result trial, err error) {
	if err := t.crew.use(s); err != nil {
		return result, err
	}
	// A short read starts the queues' threads and registers the buffer with them, and wears nothing out.
	warmUp := min(t.Size, max(t.Size/16/blockUnit*blockUnit, 2*int64(s.BlockSize)*int64(s.Parallelism)))
	err = t.crew.each(ctx, func(_ int, w *worker) error { return w.move(false, warmUp) })
	for range t.Loops {
		if err == nil && !t.NoWrite {
			err = t.crew.pass(ctx, true, &result.write, nil)
		}
		if err == nil && !t.NoRead {
			err = t.crew.pass(ctx, false, &result.read, nil)
		}
	}
	t.written += result.write.bytes
	return result, err
}

func (t *tuner) progress(step string) {
	if t.Progress == nil {
		return
	}
	done := float64(t.trials) / float64(t.mostTrials)
	if !t.Full && !t.Check {
		done = max(done, time.Since(t.start).Seconds()/t.Time.Seconds())
	}
	t.Progress(step, min(done, 1))
}

// check runs a full sweep and then holds the chosen setting against its best. The
// ratio comes from rounds of their own, since the best of many noisy figures is too high.
func (s *search) check(chosen int, sweep []stage) (*TuningCheck, error) {
	field, err := s.run(sweep, 0)
	if err != nil {
		return nil, err
	}
	ratings := s.rate()
	best := ratings.fastest(field)
	result := &TuningCheck{Rounds: sweep[0].rounds, Best: s.settings[best], Points: s.points(ratings, nil, nil), Ratio: 1}
	result.SweepRatio = result.Points[chosen].Rating
	if best != chosen {
		if result.Ratios, err = s.duel(chosen, best, duelRounds); err != nil {
			return nil, err
		}
		result.Ratio = median(result.Ratios)
	}
	return result, nil
}
