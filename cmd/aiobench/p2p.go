package main

import (
	"github.com/spf13/cobra"

	"github.com/nvmeaio/nvmeaio/bench"
	"github.com/nvmeaio/nvmeaio/internal/cli"
)

func p2pCommand() *cobra.Command {
	var opts bench.P2POptions
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "p2p",
		Short: "Check transfers from the disk to an Ascend NPU and on to the next",
		Long: `p2p needs an even number of Ascend NPUs. Each even rank fills 8 floats with its
device id, takes them through a temporary file and back to its NPU, and sends
them to the next odd rank, which prints them. A larger transfer then goes the
same way, is timed, and every byte is checked.`,
		Example: `  aiobench p2p --folder /mnt/nvme
  aiobench p2p --custom`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			report, err := bench.P2P(cmd.Context(), opts)
			return show(cmd, report, err, asJSON)
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&opts.Folder, "folder", "", "`folder` for the temporary files (default: the current one)")
	cli.SizeVar(flags, &opts.Size, "io_size", "length of the larger transfer (default 64M)")
	flags.BoolVar(&opts.Custom, "custom", false, "use HcclSendCustom and HcclRecvCustom from libhccl_custom_p2p.so")
	flags.BoolVar(&asJSON, "json", false, "print the report as JSON")
	return cmd
}
