package main

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/handle"
	"github.com/nvmeaio/nvmeaio/pinmem"
	"github.com/nvmeaio/nvmeaio/swap"
)

// open opens the stores and sets the budget. Call close also if it fails.
func (t *offloaded) open() (err error) {
	var configBudget int64
	if t.config != "" {
		if configBudget, err = t.openConfig(); err != nil {
			return err
		}
	}
	if t.budget < 0 {
		t.budget = cmp.Or(configBudget, defaultBudget)
	}
	if err := t.checkBudget(); err != nil { // the flag's was checked already
		return fmt.Errorf("%s: %w; raise buffer_count, sub_group_size or buffer_size, or give --budget", t.config, err)
	}
	if t.store == nil {
		paths, opts := t.stores, swap.Options{Engine: t.engine, Logger: t.logger, FindMembers: true}
		if paths == nil {
			paths, opts.Temporary = []string{os.TempDir()}, true
		}
		if t.store, err = swap.OpenStriped(paths, opts); err != nil {
			return err
		}
	}
	t.passes = cmp.Or(t.passes, t.store)
	t.grads, err = pinmem.Alloc(int(min(t.budget/3/blockSize, maxGradBlocks) * blockSize))
	return err
}

// openConfig opens the stores of the sections that a DeepSpeed config puts on
// NVMe, and adds up their budgets.
func (t *offloaded) openConfig() (budget int64, _ error) {
	config, err := handle.ReadDeepSpeedConfig(t.config)
	if err != nil {
		return 0, err
	}
	for _, warning := range config.Warnings {
		note("warning: %s", warning)
	}
	config.AIO.Logger = t.logger
	if t.engine, err = aio.New(config.AIO.EngineConfig()); err != nil {
		return 0, err
	}
	if t.stores != nil {
		note("warning: with --store, only the aio section of %s is used", t.config)
		return 0, nil
	}

	const rank = 0
	t.store, budget, err = swap.OpenOptimizerStore(config, rank, swap.Options{Engine: t.engine, Logger: t.logger})
	if errors.Is(err, swap.ErrNotOffloaded) {
		note("warning: %s has no offload_optimizer on nvme, so the state goes to a temporary store", t.config)
	} else if err != nil {
		return 0, err
	}

	// Two stores cannot commit as one, so this one holds nothing that must last.
	passes, more, err := swap.OpenParamStore(config, rank, t.weightType(), swap.Options{Engine: t.engine, Logger: t.logger, Temporary: true})
	if errors.Is(err, swap.ErrNotOffloaded) {
		return budget, nil
	}
	t.passes = passes
	return budget + min(more, math.MaxInt64-budget), err
}

func (t *offloaded) close() (err error) {
	for _, s := range []*swap.Store{t.passes, t.store} {
		if s != nil {
			err = errors.Join(err, s.Close()) // harmless if they are the same
		}
	}
	if t.grads != nil {
		err = errors.Join(err, t.grads.Free())
	}
	if t.engine != nil {
		err = errors.Join(err, t.engine.Close())
	}
	return err
}
