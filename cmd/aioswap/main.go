// Aioswap moves safetensors models in and out of a tensor store, and inspects
// and maintains stores. Run aioswap --help, or see docs/aioswap.md.
package main

import (
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"strings"

	"github.com/spf13/cobra"

	"github.com/nvmeaio/nvmeaio/internal/cli"
	"github.com/nvmeaio/nvmeaio/swap"
)

func main() {
	// The heap is nearly all lists of tensors that stay in use, so letting it
	// double between collections would only cost memory.
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(40)
	}
	os.Exit(cli.Run(rootCommand()))
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "aioswap",
		Short: "Import, export, inspect and maintain a tensor store",
		Long: `aioswap works on a store: one file of named tensors, each under checksums.
A command that changes a store does all of its change or none, also if it is killed.
Only import creates a store.`,
		Example: `  aioswap import model.swap ~/models/llama
  aioswap ls model.swap
  aioswap export model.swap out.safetensors`,
	}
	root.AddCommand(importCommand(), exportCommand(), lsCommand(), infoCommand(), checkCommand(), rmCommand(), compactCommand(), snapshotCommand())
	escapeErrors(root)
	return root
}

// escapeErrors makes the errors of all commands below parent safe to print.
func escapeErrors(parent *cobra.Command) {
	for _, cmd := range parent.Commands() {
		run := cmd.RunE
		cmd.RunE = func(cmd *cobra.Command, args []string) error {
			if err := run(cmd, args); err != nil {
				return printableError{err}
			}
			return nil
		}
		escapeErrors(cmd)
	}
}

// operands checks the arguments against those that the command's Use names.
func operands(cmd *cobra.Command, args []string) error {
	_, usage, _ := strings.Cut(cmd.Use, " ")
	want := len(strings.Fields(usage))
	if len(args) < want || len(args) > want && !strings.HasSuffix(usage, "...") {
		return fmt.Errorf("%s takes %s", strings.TrimPrefix(cmd.CommandPath(), cmd.Root().Name()+" "), usage)
	}
	return nil
}

var forWriting = swap.Options{MustExist: true}

// withView runs do on a snapshot, or on the last commit for "". A writer may have the store open.
func withView(cmd *cobra.Command, path, snapshot string, do func(*swap.Store) error) error {
	var view *swap.Store
	opened := make(chan error, 1)
	go func() {
		var err error
		view, err = swap.OpenSnapshot(path, snapshot, swap.Options{})
		opened <- err
	}()
	select {
	case <-cmd.Context().Done(): // a writer that has stalled in a commit must not keep Ctrl-C waiting
		return cmd.Context().Err()
	case err := <-opened:
		if err != nil {
			return err
		}
	}
	return errors.Join(do(view), view.Close())
}

// withStore runs do on the open store.
func withStore(cmd *cobra.Command, path string, opts swap.Options, do func(*swap.Store) error) error {
	store, err := swap.Open(path, opts)
	if err != nil {
		return err
	}
	before := store.Stats().Version
	if err = do(store); store.Stats().Version != before {
		fmt.Fprintf(cmd.ErrOrStderr(), "aioswap: upgraded the store from format %d; programs that know only that format can no longer open it\n", before)
	}
	closeErr := store.Close()
	if err != nil && errors.Is(closeErr, swap.ErrUncommitted) {
		return err // a failed command is meant to drop its changes
	}
	return errors.Join(err, closeErr)
}
