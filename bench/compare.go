package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"runtime"
	"runtime/debug"
	"slices"
	"time"

	"github.com/nvmeaio/nvmeaio/internal/size"
)

const (
	defaultRounds = 7
	// Shorter samples drown in the disk's noise and in fio's whole milliseconds.
	defaultMinSample = 150 * time.Millisecond
)

// CompareOptions configure [Compare]. The zero value runs every row in the current folder.
type CompareOptions struct {
	// Folder holds the temporary files. "" is the current folder.
	Folder string
	// Size is the length of the file, a multiple of 1 MiB. 0 is 1 GiB, for which the targets are set.
	// A run needs twice as much free space, and twice as much memory.
	Size int64
	// Rounds is how often each side is measured, after one warm-up. 0 is 7.
	Rounds int
	// Rows picks rows or groups of rows by name; see [ListRows]. Empty is all.
	Rows []string
	// Progress is as in [Options].
	Progress func(step string, done float64)
	// Python is a program with PyTorch and safetensors, the peers of the rows optim-arithmetic,
	// load-cached and load-all. "" skips those peers.
	Python string
}

// Compare runs the engine and its peers in alternating rounds on the same file.
// A missed target is a result, not an error. If a row fails or ctx ends, Compare
// returns the error together with the rows that were finished, if there are any.
//
// Some rows change GOMAXPROCS, or keep every P busy, while they run.
func Compare(ctx context.Context, opts CompareOptions) (*Comparison, error) {
	rows, err := selectRows(groups, opts.Rows)
	if err != nil {
		return nil, err
	}
	return compare(ctx, opts, rows, defaultMinSample)
}

func compare(ctx context.Context, opts CompareOptions, rows []row, minSample time.Duration) (*Comparison, error) {
	n, rounds := cmp.Or(opts.Size, defaultSize), cmp.Or(opts.Rounds, defaultRounds)
	if n < 0 || n%mib != 0 {
		return nil, fmt.Errorf("--io_size must be a positive multiple of 1 MiB, and %d bytes is not", n)
	}
	if err := checkCount("--rounds", rounds, maxRounds); err != nil {
		return nil, err
	}
	if opts.Python != "" {
		if _, err := exec.LookPath(opts.Python); err != nil {
			return nil, fmt.Errorf("--python: %w", err)
		}
	}
	dir, err := openFolder(opts.Folder)
	if err != nil {
		return nil, err
	}
	if err := dir.require(2, n); err != nil {
		return nil, err
	}
	if available := availableMemory(); n > available/2 {
		return nil, fmt.Errorf("not enough memory: the run needs 2 buffers of %s, and %s is available",
			size.Format(n), size.Format(available))
	}

	c := &Comparison{Rounds: rounds}
	for i, row := range rows {
		r := &rig{ctx: ctx, dir: dir, size: n, minSample: minSample, setup: &c.Setup, python: opts.Python}
		result, err := runRow(r, row, rounds, func(done float64) {
			if opts.Progress != nil {
				opts.Progress(row.name, (float64(i)+done)/float64(len(rows)))
			}
		})
		err = errors.Join(err, r.close())
		if err != nil {
			if i == 0 {
				c = nil
			}
			return c, fmt.Errorf("row %s: %w", row.name, err)
		}
		c.Rows, c.OptimKernel = append(c.Rows, result), cmp.Or(r.optimKernel, c.OptimKernel)
		debug.FreeOSMemory() // this row's slices make room for the next one's
	}
	return c, nil
}

// runRow sets a row up, warms each side up once and then takes the rounds.
func runRow(r *rig, row row, rounds int, progress func(float64)) (RowResult, error) {
	result := RowResult{Name: row.name, About: row.about, Checks: []Check{}}
	progress(0)
	sides, err := row.setup(r)
	if why, ok := errors.AsType[skip](err); ok {
		result.Skipped = []string{string(why)}
		return result, nil
	} else if err != nil {
		return result, err
	}

	var ready []side
	for i, s := range sides {
		err := warmUp(s, i == 0)
		if why, ok := errors.AsType[skip](err); ok {
			result.Skipped = append(result.Skipped, s.name+": "+string(why))
			if i == 0 {
				return result, nil
			}
			continue
		} else if err != nil {
			return result, fmt.Errorf("%s: %w", s.name, err)
		}
		ready = append(ready, s)
	}
	if len(ready) == 1 && len(ready[0].checks) == 0 {
		return result, nil // nothing is left to compare with
	}

	samples := make([][]sample, len(ready))
	for round := range rounds {
		progress(float64(round+1) / float64(rounds+1))
		for i := range ready {
			// Going backwards in odd rounds puts each side as often before another as after it.
			if round%2 == 1 {
				i = len(ready) - 1 - i
			}
			runtime.GC() // no side pays for another's garbage
			s, err := ready[i].run()
			if err != nil {
				return result, fmt.Errorf("%s: %w", ready[i].name, err)
			}
			samples[i] = append(samples[i], s)
		}
	}

	for i, s := range ready[1:] {
		for _, c := range s.checks {
			result.Checks = append(result.Checks, c.judge(samples[0], s.name, samples[i+1]))
		}
	}
	for _, c := range ready[0].checks {
		result.Checks = append(result.Checks, c.judge(samples[0], "", nil))
	}
	return result, nil
}

func warmUp(s side, ours bool) error {
	if ours && s.verify != nil {
		if err := s.verify(); err != nil {
			return err
		}
	}
	_, err := s.run()
	return err
}

// judge holds our samples, divided round by round by the peer's if there is a peer, against the target.
func (c check) judge(ours []sample, peer string, theirs []sample) Check {
	figures := func(samples []sample) []float64 {
		v := make([]float64, len(samples))
		for i, s := range samples {
			v[i] = c.of(s)
		}
		return v
	}
	values := figures(ours)
	result := Check{Metric: c.name, Unit: c.unit, Ours: median(values), Peer: peer, AtLeast: c.atLeast, AtMost: c.atMost}
	defined := true
	if peer != "" {
		divisors := figures(theirs)
		result.Theirs, defined = median(divisors), !slices.Contains(divisors, 0)
		for i := range values {
			values[i] = quotient(values[i], divisors[i])
		}
	}
	result.Values, result.Median = values, median(values)
	if c.atLeast != nil || c.atMost != nil {
		result.Met = new(defined &&
			(c.atLeast == nil || result.Median >= *c.atLeast) &&
			(c.atMost == nil || result.Median <= *c.atMost))
	}
	return result
}
