package main

import (
	"github.com/spf13/cobra"

	"github.com/nvmeaio/nvmeaio/bench"
)

func doctorCommand() *cobra.Command {
	var opts bench.DoctorOptions
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Say what this machine offers the engine, and how to get the rest",
		Long: `doctor checks io_uring, direct I/O in a folder, memlock and huge pages.
It then looks for CANN, HCCL, CUDA and NVSHMEM, and says where it looked.
Each shortfall comes with its remedy. A missing device is not a failure.
It changes no setting and leaves nothing behind.`,
		Example: `  aiobench doctor --folder /mnt/nvme
  aiobench doctor --json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			diagnosis, err := bench.Doctor(cmd.Context(), opts)
			return show(cmd, diagnosis, err, asJSON)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&opts.Folder, "folder", "", "`folder` in which to try direct I/O (default: the current one)")
	flags.BoolVar(&asJSON, "json", false, "print the diagnosis as JSON")
	return cmd
}
