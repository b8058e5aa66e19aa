package main

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/nvmeaio/nvmeaio/internal/size"
	"github.com/nvmeaio/nvmeaio/swap"
)

type tensorRow struct {
	Name  string     `json:"name"`
	DType swap.DType `json:"dtype"`
	Shape []int64    `json:"shape"`
	Size  int64      `json:"size"`
}

func lsCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "ls STORE",
		Short: "List the tensors: name, dtype, shape and size",
		Args:  operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			rows := []tensorRow{}
			err := withStore(args[0], forReading, func(store *swap.Store) error {
				for name := range store.Names() {
					info, err := store.Stat(name)
					if err != nil {
						return err
					}
					rows = append(rows, tensorRow{name, info.DType, append([]int64{}, info.Shape...), info.Size()})
				}
				return nil
			})
			if err != nil {
				return err
			}
			if asJSON {
				return printJSON(cmd.OutOrStdout(), rows)
			}
			return printTable(cmd.OutOrStdout(), func(w io.Writer) {
				fmt.Fprintln(w, "NAME\tDTYPE\tSHAPE\tSIZE")
				for _, r := range rows {
					shape := strings.ReplaceAll(fmt.Sprint(r.Shape), " ", ",")
					fmt.Fprintf(w, "%s\t%s\t%s\t%s\n", printable(r.Name), r.DType, shape, size.Format(r.Size))
				}
			})
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the list as JSON, with sizes in bytes")
	return cmd
}

func printTable(out io.Writer, rows func(io.Writer)) error {
	buffered := bufio.NewWriter(out) // keeps the first error
	w := tabwriter.NewWriter(buffered, 0, 0, 2, ' ', 0)
	rows(w)
	return cmp.Or(w.Flush(), buffered.Flush())
}

type summary struct {
	Version        int               `json:"version"`
	Generation     uint64            `json:"generation"`
	Tensors        int               `json:"tensors"`
	TensorBytes    int64             `json:"tensor_bytes"`
	FileSize       int64             `json:"file_size"`
	FreeBytes      int64             `json:"free_bytes"`
	Direct         bool              `json:"direct"`
	BufferedReason string            `json:"buffered_reason,omitempty"`
	Metadata       map[string]string `json:"metadata"`
}

func infoCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "info STORE",
		Short: "Show a store's format, use of space and metadata",
		Args:  operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			return withStore(args[0], forReading, func(store *swap.Store) error {
				st := store.Stats()
				s := summary{st.Version, st.Generation, st.Tensors, st.TensorBytes, st.FileSize, st.FreeBytes, st.Mode.Direct, st.Mode.Reason, map[string]string{}}
				maps.Copy(s.Metadata, store.Metadata())
				if asJSON {
					return printJSON(cmd.OutOrStdout(), s)
				}
				return printTable(cmd.OutOrStdout(), s.print)
			})
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the summary as JSON, with sizes in bytes")
	return cmd
}

func (s summary) print(w io.Writer) {
	mode := "direct"
	if !s.Direct {
		mode = "buffered: " + s.BufferedReason
	}
	fmt.Fprintf(w, "format\t%d\ngeneration\t%d\ntensors\t%d\n", s.Version, s.Generation, s.Tensors)
	fmt.Fprintf(w, "tensor data\t%s\nfile size\t%s\nfree\t%s\n", size.Format(s.TensorBytes), size.Format(s.FileSize), size.Format(s.FreeBytes))
	fmt.Fprintf(w, "I/O\t%s\n", mode)
	for _, key := range slices.Sorted(maps.Keys(s.Metadata)) {
		fmt.Fprintf(w, "metadata\t%s = %s\n", printable(key), printable(s.Metadata[key]))
	}
}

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
