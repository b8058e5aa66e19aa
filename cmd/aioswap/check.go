package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/nvmeaio/nvmeaio/internal/size"
	"github.com/nvmeaio/nvmeaio/swap"
)

func checkCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "check STORE",
		Short: "Read a whole store and report any damage",
		Long: `check verifies every tensor against its checksums, and the store's own structure.
It changes nothing. It prints a line for each finding, and exits with status 1 if there is one.`,
		Args: operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			return withStore(args[0], forReading, func(store *swap.Store) error {
				findings, err := check(cmd, store)
				if err != nil {
					return err
				}
				out, stats, lost := cmd.OutOrStdout(), store.Stats(), 0
				for _, f := range findings {
					if f.Name != "" {
						lost++
						fmt.Fprintf(out, "tensor %q: ", f.Name)
					}
					fmt.Fprintln(out, escape(f.Err.Error()))
				}
				switch {
				case lost > 0:
					return fmt.Errorf("%s is damaged: %d of %s cannot be read; export --skip-damaged saves the rest", args[0], lost, countTensors(stats.Tensors))
				case len(findings) > 0:
					return fmt.Errorf("%s is damaged, but all its tensors can be read", args[0])
				}
				_, err = fmt.Fprintf(out, "ok: %s, %s\n", countTensors(stats.Tensors), size.Format(stats.TensorBytes))
				return err
			})
		},
	}
}

// check returns the findings of a complete Check, or what kept it from completing.
func check(cmd *cobra.Command, store *swap.Store) (findings []*swap.Error, _ error) {
	_, err := withBar(cmd, "checking", func(p swap.Progress) error { return store.Check(cmd.Context(), p) })
	joined, ok := err.(interface{ Unwrap() []error })
	if !ok {
		return nil, err
	}
	if err := cmd.Context().Err(); err != nil {
		return nil, err
	}
	for _, err := range joined.Unwrap() {
		finding, ok := errors.AsType[*swap.Error](err)
		if !ok {
			return nil, err
		}
		findings = append(findings, finding)
	}
	return findings, nil
}
