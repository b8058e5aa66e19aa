package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/nvmeaio/nvmeaio/test/vm/internal/job"
)

// programPath is where the guest finds the command of -exec.
const programPath = "/program"

// runProgram boots the machine to run that command, and reports its output.
func (m *machine) runProgram(ctx context.Context, args []string, report io.Writer) error {
	var facts *job.Facts
	var failure error
	err := m.boot(ctx, []job.Step{probeStep, {Args: append([]string{programPath}, args...)}}, func(line string) {
		switch event, ok := job.Parse(line); {
		case !ok:
			fmt.Fprintln(report, line)
		case event.Facts != nil:
			facts = event.Facts
			fmt.Fprintln(report, describe(facts))
		case event.Exit != nil && *event.Exit != 0:
			failure = fmt.Errorf("exit status %d", *event.Exit)
		}
	})
	return errors.Join(err, failure, m.verify(facts))
}
