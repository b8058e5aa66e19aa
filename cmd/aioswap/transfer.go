package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/nvmeaio/nvmeaio/internal/cli"
	"github.com/nvmeaio/nvmeaio/internal/size"
	"github.com/nvmeaio/nvmeaio/internal/tensor"
	"github.com/nvmeaio/nvmeaio/swap"
)

const tensorUsage = "only the tensor of this `name`; can be repeated"

func importCommand() *cobra.Command {
	var opts swap.ImportOptions
	cmd := &cobra.Command{
		Use:   "import STORE PATH",
		Short: "Copy a safetensors model into a store",
		Long: `import copies the tensors and metadata of a safetensors model into STORE and commits.
PATH is a file, a shard index or a model's folder. STORE is created if it does not exist.
Tensors of the same names are replaced. If the import fails, nothing has changed.`,
		Args: operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			return withStoreOrNew(cmd, args[0], func(store *swap.Store) error {
				moved, err := withBar(cmd, "importing", func(p swap.Progress) error {
					opts.Progress = p
					if err := store.Import(cmd.Context(), args[1], opts); err != nil {
						return err
					}
					return store.Commit(cmd.Context())
				})
				if err != nil {
					return err
				}
				if records, _ := fs.Glob(os.DirFS(args[1]), "rank-*-of-*.json"); len(records) > 0 { // only a bad pattern fails
					note(cmd, "%s is a checkpoint, and import does not read its checksums; restore does", printable(args[1]))
				}
				_, err = fmt.Fprintf(cmd.OutOrStdout(), "imported %s; the store has %s\n", size.Format(moved), countTensors(store.Stats().Tensors))
				return err
			})
		},
	}
	cmd.Flags().StringArrayVar(&opts.Names, "tensor", nil, tensorUsage)
	return cmd
}

func exportCommand() *cobra.Command {
	var opts swap.ExportOptions
	var skipDamaged bool
	var snapshot string
	cmd := &cobra.Command{
		Use:   "export STORE OUT",
		Short: "Write a store's tensors as safetensors",
		Long: `export writes the tensors and metadata of STORE to OUT, and checks every byte on the way.
OUT is a file or a folder. It is replaced in one step, so it is never left half written.
A program may go on writing to the store meanwhile.

With --shard-size, an OUT that does not end in .safetensors is a folder.`,
		Example: `  aioswap export model.swap out.safetensors
  aioswap export model.swap out --shard-size 4G
  aioswap export model.swap rescued.safetensors --skip-damaged`,
		Args: operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			return withViewOf(cmd, pathsOf(cmd, args[0]), snapshot, swap.Options{AllowMissing: skipDamaged}, func(store *swap.Store) (err error) {
				if skipDamaged {
					if opts.Names, err = undamaged(cmd, store, opts.Names); err != nil {
						return err
					}
				}
				moved, err := withBar(cmd, "exporting", func(p swap.Progress) error {
					opts.Progress = p
					return store.Export(cmd.Context(), args[1], opts)
				})
				if errors.Is(err, swap.ErrCorrupt) && !skipDamaged {
					return fmt.Errorf("%w\nAdd --skip-damaged to export the tensors that are intact", err)
				} else if err != nil {
					return err
				}
				count := store.Stats().Tensors
				if opts.Names != nil {
					count = len(tensor.Distinct(opts.Names))
				}
				_, err = fmt.Fprintf(cmd.OutOrStdout(), "exported %s, %s\n", countTensors(count), size.Format(moved))
				return err
			})
		},
	}
	flags := cmd.Flags()
	flags.StringArrayVar(&opts.Names, "tensor", nil, tensorUsage)
	cli.SizeVar(flags, &opts.ShardSize, "shard-size", "write an index and shards with at most this much data each, such as 4G")
	flags.BoolVar(&skipDamaged, "skip-damaged", false, "check the store first, and leave out the tensors that are damaged or have a part in a missing member")
	snapshotFlag(cmd, &snapshot)
	return cmd
}

// undamaged returns those of names, or of all tensors, that can be read, and says which it drops.
func undamaged(cmd *cobra.Command, store *swap.Store, names []string) ([]string, error) {
	findings, err := check(cmd, store)
	if err != nil {
		return nil, err
	}
	for _, m := range store.Members() {
		if m.Missing {
			note(cmd, "going on without %s, which is missing, unreadable or an older copy", printable(m.Path))
		}
	}
	damaged := make(map[string]bool)
	for _, f := range findings {
		if name, ok := f.Tensor(); ok {
			damaged[name] = true
		}
	}
	if names == nil {
		names = slices.Collect(store.Names())
	}
	kept := []string{} // nil would mean all
	for _, name := range tensor.Distinct(names) {
		if damaged[name] {
			note(cmd, "leaving out damaged tensor %q", name)
		} else {
			kept = append(kept, name)
		}
	}
	return kept, nil
}
