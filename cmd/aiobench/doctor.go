package main

import (
	"errors"

	"github.com/spf13/cobra"
)

func doctorCommand() *cobra.Command {
	var folders *listFlag
	var verbose, asJSON bool
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Say what this machine offers the engine, and how to get the rest",
		Long: `doctor checks io_uring, direct I/O in each folder, memlock and huge pages.
Each shortfall comes with its remedy. It then looks for CANN, HCCL, CUDA and
NVSHMEM. A missing device is not a failure.
It changes no setting and leaves nothing behind.`,
		Example: `  aiobench doctor --folder /mnt/nvme
  aiobench doctor --folder /mnt/a /mnt/b --verbose
  aiobench doctor --json`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			diagnosis, err := diagnose(cmd.Context(), folders.values)
			if diagnosis != nil && !verbose && !asJSON {
				diagnosis.Devices = foldMissingVendors(diagnosis.Devices)
			}
			return show(cmd, diagnosis, err, asJSON)
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	folders = listVar(cmd, "folder", "DIR...", "folders in which to try direct I/O (default: the current one)")
	folders.errEmpty = errors.New("--folder needs the name of a folder")
	flags.BoolVar(&verbose, "verbose", false, "for a vendor that is not installed, say where doctor looked and how to install it")
	flags.BoolVar(&asJSON, "json", false, "print the whole diagnosis as JSON")
	folders.endAtFlags()
	return cmd
}
