package optim

import (
	"context"
	"slices"
	"strings"

	"github.com/nvmeaio/nvmeaio/optim/internal/kernel"
	"github.com/nvmeaio/nvmeaio/swap"
)

// A result of a conversion has this suffix until it is complete.
const temporarySuffix = ".new"

// A conversion makes tensors of the state, from others or from memory.
type conversion struct {
	results     []swap.Info
	group       swap.Group
	leastBudget int64
	fill        func(*worker, swap.Tile)
}

// fromMemory stores data. Put would pin memory outside the budget.
func fromMemory(info swap.Info, data []byte) conversion {
	return conversion{
		results: []swap.Info{info}, leastBudget: chunkSize,
		group: swap.Group{Write: []string{info.Name + temporarySuffix}},
		fill:  func(_ *worker, t swap.Tile) { copy(t.Write[0], data[t.Offset*int64(info.DType.Bits()/8):]) },
	}
}

func (o *Optimizer) masterConversion(p *param) conversion {
	return conversion{
		results: []swap.Info{p.weights}, leastBudget: o.smallestTile(p, []swap.Info{p.Info, p.weights}),
		group: swap.Group{Read: []string{p.Name}, Write: []string{p.weights.Name + temporarySuffix}},
		fill: func(w *worker, t swap.Tile) {
			floats{swap.F32, t.Write[0]}.convert(floats{p.DType, t.Read[0]}, w.weights, 0, t.Len)
		},
	}
}

func (o *Optimizer) momentConversion(p *param, stored *momentLayout) conversion {
	c := conversion{results: p.moments.all(), leastBudget: o.smallestTile(p, slices.Concat(stored.tensors, p.moments.tensors))}
	c.fill = func(w *worker, t swap.Tile) {
		src, dst := stored.tile(t.Read, t), p.moments.tile(t.Write, t)
		// No step has the number 0, so this noise is independent of theirs.
		noise := [2]kernel.Noise{p.noise(o.config.Seed, 0, 0).At(t.Offset), p.noise(o.config.Seed, 0, 1).At(t.Offset)}
		for from, to := range ranges(t.Len, stripLen) {
			dst.store(src.load(&w.moments, from, to), from, to, noise)
		}
	}
	stored.addTo(&c.group, &c.group.Read, "")
	p.moments.addTo(&c.group, &c.group.Write, temporarySuffix)
	return c
}

// convert runs the conversions in one sweep, and then gives their results their names.
func (o *Optimizer) convert(ctx context.Context, conversions []conversion) error {
	if len(conversions) == 0 {
		return nil
	}
	var temporaries []swap.Info
	var least int64
	groups := make([]swap.Group, len(conversions))
	for i, c := range conversions {
		groups[i], least = c.group, max(least, c.leastBudget)
		for _, info := range c.results {
			info.Name += temporarySuffix
			if o.exists(info.Name) {
				return errNameTaken(info.Name)
			}
			temporaries = append(temporaries, info)
		}
	}
	pool, err := o.newPool(ctx, least, false)
	if err != nil {
		return err
	}
	defer pool.close()
	return o.withZeros(ctx, temporaries, func() error {
		err := pool.sweep(ctx, o.store, groups, func(w *worker, t swap.Tile) error {
			conversions[t.Group].fill(w, t)
			return nil
		})
		for i := 0; i < len(temporaries) && err == nil; i++ {
			err = o.store.Rename(temporaries[i].Name, strings.TrimSuffix(temporaries[i].Name, temporarySuffix))
		}
		return err
	})
}

// withZeros makes tensors of zeros for fill to sweep, and deletes them if it fails.
func (o *Optimizer) withZeros(ctx context.Context, infos []swap.Info, fill func() error) error {
	if len(infos) > 0 {
		if err := o.store.PutZeros(ctx, infos...); err != nil {
			return err
		}
	}
	err := fill()
	for i := 0; err != nil && i < len(infos); i++ {
		_ = o.store.Delete(infos[i].Name) // it fails only if it is gone, or on a store that can commit nothing
	}
	return err
}
