package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nvmeaio/nvmeaio/swap"
)

// A split says where the time of some steps went.
type split struct {
	total, disk, budget, arithmetic, checksums, commits time.Duration
}

// spent returns the sums so far, without a total.
func (t *offloaded) spent() (s split) {
	for _, store := range slices.Compact([]*swap.Store{t.store, t.passes}) {
		times := store.Times()
		s.disk += times.ReadWait + times.WriteWait
		s.budget += times.BudgetWait
		s.checksums += times.Checksums
		s.commits += times.Commits
	}
	s.arithmetic = t.net.busy + t.opt.Times().Arithmetic
	return s
}

// timeStep begins a step. The function that it returns adds that step to t.split and stepTime.
func (t *offloaded) timeStep() (end func()) {
	before, began := t.spent(), time.Now()
	return func() {
		step := t.spent()
		step.add(before, -1)
		step.total = time.Since(began)
		t.split.add(step, 1)
		for _, p := range step.parts() {
			stepTime.WithLabelValues(p.name).Add(p.time.Seconds())
		}
	}
}

func (s *split) add(other split, sign time.Duration) {
	s.total += sign * other.total
	s.disk += sign * other.disk
	s.budget += sign * other.budget
	s.arithmetic += sign * other.arithmetic
	s.checksums += sign * other.checksums
	s.commits += sign * other.commits
}

type part struct {
	name, verdict string
	time          time.Duration
}

func (s split) parts() []part {
	return []part{
		{"disk", "the disk", s.disk},
		{"budget", "the budget, so raise --budget", s.budget},
		{"arithmetic", "the arithmetic", s.arithmetic},
		{"checksums", "the checksums", s.checksums},
		{"commits", "the commits", s.commits},
		{"other", "other work, such as growing the file", max(s.total-s.disk-s.budget-s.arithmetic-s.checksums-s.commits, 0)},
	}
}

// String gives each part's share, and names the largest.
func (s split) String() string {
	parts := s.parts()
	var shares []string
	for _, p := range parts {
		shares = append(shares, fmt.Sprintf("%s %.0f%%", p.name, 100*p.time.Seconds()/s.total.Seconds()))
	}
	largest := slices.MaxFunc(parts, func(a, b part) int { return cmp.Compare(a.time, b.time) })
	return fmt.Sprintf("the steps took %v: %s; the bottleneck is %s", s.total.Round(time.Millisecond), strings.Join(shares, ", "), largest.verdict)
}
