package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/handle"
)

// withConfig returns the aio settings of a DeepSpeed config, overridden by
// those that the flags have set, and prints its warnings.
func withConfig(flags aio.Config, path string, stderr io.Writer) (aio.Config, error) {
	if path == "" {
		return flags, errors.New("--config needs the name of a file")
	}
	config, err := handle.ReadDeepSpeedConfig(path)
	if err != nil {
		return flags, err
	}
	for _, warning := range config.Warnings {
		fmt.Fprintf(stderr, "aiobench: warning: %s: %s\n", path, warning)
	}
	file := config.AIO.EngineConfig()
	flags.BlockSize = cmp.Or(flags.BlockSize, file.BlockSize)
	flags.QueueDepth = cmp.Or(flags.QueueDepth, file.QueueDepth)
	flags.Parallelism = cmp.Or(flags.Parallelism, file.Parallelism)
	flags.SingleSubmit, flags.Lockstep = file.SingleSubmit, file.Lockstep
	return flags, nil
}
