package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strconv"

	"github.com/nvmeaio/nvmeaio/half"
	"github.com/nvmeaio/nvmeaio/optim"
	"github.com/nvmeaio/nvmeaio/pinmem"
	"github.com/nvmeaio/nvmeaio/swap"
)

// resume makes the optimizer, and returns the number of steps that the store has
// done. It fills an empty store with step 0.
func (t *offloaded) resume(ctx context.Context) (done int, err error) {
	if len(t.store.Metadata()) == 0 && t.store.Stats().Tensors == 0 {
		if err := t.create(ctx); err != nil {
			return 0, err
		}
	}
	stored, first := t.store.Metadata(), t.net.blocks[0].name
	done, err = strconv.Atoi(stored["step"])
	weights, statErr := t.store.Stat(first)
	switch {
	case err != nil || statErr != nil || done < 0 || stored["params"] == "":
		return 0, errors.New("the store holds the data of another program; choose another store")
	case stored["params"] != fmt.Sprint(t.params):
		return 0, fmt.Errorf("the store was made with --params %s, not %d; use that, or another store", stored["params"], t.params)
	case weights.DType != t.weightType():
		return 0, fmt.Errorf("the store's weights are %s, and they keep their type; use --no-master=%t, or another store", weights.DType, !t.noMaster)
	}
	if err := t.renameOldMoments(done); err != nil {
		return 0, err
	}
	if m, err := t.store.Stat(first + "/exp_avg"); err == nil && m.DType != momentTypes[t.moments] {
		note("converting the stored moments to --moments %v", t.moments)
	}

	config := optim.Config{
		Algorithm: optim.Adam, Groups: make([]optim.Group, layers),
		Moments: t.moments, NoMaster: t.noMaster, Budget: t.budget / 3, ImportedSteps: int64(done),
	}
	for _, b := range t.net.blocks {
		layer := &config.Groups[b.layer]
		layer.Params, layer.LR = append(layer.Params, b.name), b.rate
	}
	if t.opt, err = optim.New(ctx, t.store, t.net.forwardOrder, config); errors.Is(err, swap.ErrBudget) {
		return 0, fmt.Errorf("%w; give three times that as --budget", err)
	} else if err != nil {
		return 0, err
	}
	return done, t.store.Commit(ctx) // writes nothing if nothing has changed
}

func (t *offloaded) create(ctx context.Context) error {
	var infos []swap.Info
	var groups []swap.Group
	for _, b := range t.net.blocks {
		infos, groups = append(infos, b.info(t.weightType())), append(groups, swap.Group{Write: []string{b.name}})
	}
	if err := errors.Join(t.store.PutZeros(ctx, infos...), t.store.SetMetadata("params", fmt.Sprint(t.params)), t.store.SetMetadata("step", "0")); err != nil {
		return err
	}
	return t.store.Sweep(ctx, groups, swap.SweepOptions{Budget: t.budget / 3}, func(tile swap.Tile) error {
		if b := t.net.blocks[tile.Group]; tile.Offset == 0 { // a block's tiles come in order
			b.initialize(t.wide[:b.rows*b.cols])
		}
		if t.noMaster {
			half.ToBF16(pinmem.View[uint16](tile.Write[0]), t.wide[tile.Offset:])
		} else {
			copy(pinmem.View[float32](tile.Write[0]), t.wide[tile.Offset:])
		}
		return nil
	})
}

// renameOldMoments hands the optimizer the moments that earlier versions of this
// program kept as NAME.exp_avg. At step 0 they are zeros, and it makes its own.
func (t *offloaded) renameOldMoments(done int) (err error) {
	for _, b := range t.net.blocks {
		for _, moment := range []string{"exp_avg", "exp_avg_sq"} {
			if done == 0 {
				err = t.store.Delete(b.name + "." + moment)
			} else {
				err = t.store.Rename(b.name+"."+moment, b.name+"/"+moment)
			}
			if err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
	}
	return nil
}
