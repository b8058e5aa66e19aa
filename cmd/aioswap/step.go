package main

import (
	"errors"
	"strconv"

	"github.com/spf13/cobra"
)

// noStep stands for a flag that is absent, since 0 is a step.
const noStep = -1

// parseWhole reads only decimals. pflag would take the 000000010 of a step's folder for 8.
func parseWhole(s string) (int64, error) {
	n, err := strconv.ParseInt(s, 10, 64)
	if errors.Is(err, strconv.ErrSyntax) {
		return 0, errors.New("not a whole number")
	} else if err != nil || n < 0 {
		return 0, errors.New("out of range")
	}
	return n, nil
}

// stepFlag adds a flag that names a step. Without it, *step is noStep.
func stepFlag(cmd *cobra.Command, step *int64, name, usage string) {
	*step = noStep
	cmd.Flags().Func(name, usage, func(s string) (err error) {
		*step, err = parseWhole(s)
		return err
	})
}
