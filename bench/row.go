package bench

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"
)

// groups is all that Compare can run, in order. Each group's rows live in a file of their own.
var groups = []group{
	{"engine", engineRows},
	{"store", storeRows},
	{"catalog", catalogRows},
	{"files", fileRows},
	{"models", modelRows},
	{"pipeline", pipelineRows},
	{"optim", optimRows},
	{"checkpoint", checkpointRows},
	{"striped", stripedRows},
	{"hook", hookRows},
}

type group struct {
	name string
	rows []row
}

// A row is one piece of work, done by us and by peers.
type row struct {
	name, about string
	// setup prepares the sides, ours first. What it takes from the rig lasts until the row ends.
	setup func(*rig) ([]side, error)
}

// A side is one contestant.
type side struct {
	name string
	// run takes one sample.
	run func() (sample, error)
	// verify, if set, proves once, before the warm-up, that our side moves the right bytes.
	verify func() error
	// checks on a peer judge ours divided by the peer; on our side, our own figure.
	checks []check
}

// want returns s with the checks added.
func (s side) want(checks ...check) side {
	s.checks = slices.Concat(s.checks, checks)
	return s
}

// A skip is an error that means that a row or side cannot run on this machine, and why.
type skip string

func (s skip) Error() string { return string(s) }

// errBuffered skips a row that would only measure the page cache.
const errBuffered = skip("the folder has no direct I/O")

// unavailable is a side that is skipped with a note.
func unavailable(name, why string) side {
	return side{name: name, run: func() (sample, error) { return sample{}, skip(why) }}
}

// A metric turns a sample into a figure.
type metric struct {
	name, unit string
	of         func(sample) float64
}

var (
	speed    = metric{"speed", "GiB/s", func(s sample) float64 { return s.bytesPerSecond() / gib }}
	cpu      = metric{"CPU", "s/GiB", sample.cpuPerGiB}
	duration = metric{"time", "ms", func(s sample) float64 { return quotient(s.elapsed.Seconds()*1e3, float64(s.ops)) }}
	latency  = metric{"latency", "µs", func(s sample) float64 { return quotient(s.elapsed.Seconds()*1e6, float64(s.ops)) }}
)

// counted is the metric for a sample's count.
func counted(name, unit string) metric {
	return metric{name, unit, func(s sample) float64 { return s.count }}
}

// A check is a metric with its target, if it has one.
type check struct {
	metric
	atLeast, atMost *float64
}

func (m metric) atLeast(v float64) check { return check{metric: m, atLeast: &v} }
func (m metric) atMost(v float64) check  { return check{metric: m, atMost: &v} }
func (m metric) shown() check            { return check{metric: m} }

// A batch is work that this process does and times itself.
type batch struct {
	bytes, ops    int64 // what one call of do moves
	do            func() error
	before, after func() error // optional, around each do, not timed
	verify        func() error // optional, see side
}

// sample repeats b until it has run for at least the given time.
func (b batch) sample(ctx context.Context, atLeast time.Duration) (sample, error) {
	var s sample
	for {
		if err := ctx.Err(); err != nil {
			return s, err
		}
		if b.before != nil {
			if err := b.before(); err != nil {
				return s, err
			}
		}
		err := s.time(b.do)
		if b.after != nil {
			err = cmp.Or(err, b.after())
		}
		s.bytes += b.bytes
		s.ops += b.ops
		if err != nil || s.elapsed >= atLeast {
			return s, err
		}
	}
}

// selectRows returns the rows that the names of rows or groups pick, in the table's order. No names pick all.
func selectRows(groups []group, names []string) ([]row, error) {
	var picked []row
	var known []string
	for _, g := range groups {
		known = append(known, g.name)
		for _, r := range g.rows {
			known = append(known, r.name)
			if len(names) == 0 || slices.Contains(names, g.name) || slices.Contains(names, r.name) {
				picked = append(picked, r)
			}
		}
	}
	for _, name := range names {
		if !slices.Contains(known, name) {
			return nil, fmt.Errorf("no row or group is named %q; there are: %s", name, strings.Join(known, ", "))
		}
	}
	return picked, nil
}

// A RowInfo describes a row of [Compare].
type RowInfo struct {
	Group, Name string // either picks it in [CompareOptions]
	About       string // its work, in a line
}

// ListRows returns all rows, in the order in which [Compare] runs them.
func ListRows() (rows []RowInfo) {
	for _, g := range groups {
		for _, r := range g.rows {
			rows = append(rows, RowInfo{g.name, r.name, r.about})
		}
	}
	return rows
}
