package main

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/nvmeaio/nvmeaio/internal/cli"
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
			var rows []tensorRow
			err := withStore(args[0], forReading, func(store *swap.Store) error {
				rows = make([]tensorRow, 0, store.Stats().Tensors)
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
				return printRowsJSON(cmd.OutOrStdout(), rows)
			}
			return printRows(cmd.OutOrStdout(), rows)
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the list as JSON, with sizes in bytes")
	return cmd
}

// printRowsJSON and printRows hold the text of one row at a time, as there can be millions.
func printRowsJSON(out io.Writer, rows []tensorRow) error {
	if len(rows) == 0 {
		_, err := fmt.Fprintln(out, "[]")
		return err
	}
	w, before := bufio.NewWriter(out), "["
	var text bytes.Buffer
	for _, r := range rows {
		text.Reset()
		if err := cli.PrintJSON(&text, r); err != nil {
			return err
		}
		fmt.Fprint(w, before, "\n  ", strings.ReplaceAll(escape(strings.TrimSpace(text.String())), "\n", "\n  "))
		before = ","
	}
	fmt.Fprintln(w, "\n]")
	return w.Flush()
}

func printRows(out io.Writer, rows []tensorRow) error {
	lines := func(line func(cells [4]string)) {
		line([4]string{"NAME", "DTYPE", "SHAPE", "SIZE"})
		for _, r := range rows {
			line([4]string{printable(r.Name), string(r.DType), strings.ReplaceAll(fmt.Sprint(r.Shape), " ", ","), size.Format(r.Size)})
		}
	}
	var widths [4]int
	lines(func(cells [4]string) {
		for i, c := range cells {
			widths[i] = max(widths[i], utf8.RuneCountInString(c))
		}
	})
	w := bufio.NewWriter(out)
	lines(func(c [4]string) {
		fmt.Fprintf(w, "%-*s  %-*s  %-*s  %s\n", widths[0], c[0], widths[1], c[1], widths[2], c[2], c[3])
	})
	return w.Flush()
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
		fmt.Fprintf(w, "metadata\t%s = %s\n", brief(key), brief(s.Metadata[key]))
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
