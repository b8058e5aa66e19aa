package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/nvmeaio/nvmeaio/test/vm/internal/job"
)

var errKilled = errors.New("killed")

// runKills kills the machine n times while a store commits. Each boot checks
// what the one before has left, and the boots take turns with the backends.
func (m *machine) runKills(ctx context.Context, n int, random *rand.Rand, report io.Writer) error {
	var l ledger
	start := time.Now()
	for i := range n + 1 {
		if err := m.bootAndKill(ctx, &l, backends[i%len(backends)], i < n, random); err != nil {
			return fmt.Errorf("after %d kills: %w", i, err)
		}
	}
	fmt.Fprintf(report, "%d kills in %d commits: the store was whole each time, %d times with a commit not yet acknowledged, in %v\n",
		n, l.acknowledged, l.ahead, time.Since(start).Round(time.Second))
	return nil
}

// bootAndKill boots the machine to check its store. If kill is set, the guest
// goes on to commit, and dies at a random point of a random commit.
func (m *machine) bootAndKill(ctx context.Context, l *ledger, backend string, kill bool, random *rand.Rand) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	step := job.Step{Args: []string{job.Init, "check"}, Env: []string{"NVMEAIO_BACKEND=" + backend}}
	if kill {
		step.Args[1] = "commit"
	}
	var (
		commitsLeft, delay = 2 + random.IntN(16), 2 * random.Float64() // the delay is in commits
		previous           time.Time
		facts              *job.Facts
		output             []string
	)
	checked := errors.New("the guest did not check the store")
	err := m.boot(ctx, []job.Step{probeStep, step}, func(line string) {
		switch event, ok := job.Parse(line); {
		case !ok:
			output = append(output, line)
		case event.Facts != nil:
			facts = event.Facts
		case event.Found != nil:
			if checked = l.found(*event.Found); checked != nil {
				cancel(checked)
			}
		case event.Committed != nil:
			l.acknowledged = *event.Committed
			if commitsLeft--; commitsLeft == 0 {
				time.AfterFunc(time.Duration(delay*float64(time.Since(previous))), func() { cancel(errKilled) })
			}
			previous = time.Now()
		case event.Exit != nil && *event.Exit != 0:
			cancel(fmt.Errorf("the guest failed: %s", strings.Join(output, "\n")))
		}
	})
	switch {
	case err != nil && !errors.Is(err, errKilled):
		return err
	case err == nil && kill:
		return errors.New("the machine ended before it was killed")
	}
	return errors.Join(checked, m.verify(facts))
}

// A ledger is what the host knows of the store's commits.
type ledger struct {
	acknowledged int // the newest commit that the guest has called durable
	ahead        int // boots that found a newer one
}

// found judges the commit that the store holds after a boot.
func (l *ledger) found(n int) error {
	if n < l.acknowledged {
		return fmt.Errorf("the store holds commit %d, but commit %d was acknowledged", n, l.acknowledged)
	}
	if n > l.acknowledged {
		l.ahead++
	}
	l.acknowledged = n
	return nil
}
