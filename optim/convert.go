package optim

import (
	"context"
	"slices"

	"github.com/nvmeaio/nvmeaio/optim/internal/kernel"
	"github.com/nvmeaio/nvmeaio/swap"
)

// A result of a conversion has this suffix until it is complete.
const temporarySuffix = ".new"

// A conversion computes tensors of a parameter's state from others.
type conversion struct {
	param    *param
	operands []swap.Info // the tensors of group, without scales
	results  []swap.Info
	group    swap.Group
	fill     func(*worker, swap.Tile)
}

func masterConversion(p *param) conversion {
	return conversion{
		param: p, operands: []swap.Info{p.Info, p.weights}, results: []swap.Info{p.weights},
		group: swap.Group{Read: []string{p.Name}, Write: []string{p.weights.Name + temporarySuffix}},
		fill: func(w *worker, t swap.Tile) {
			floats{swap.F32, t.Write[0]}.convert(floats{p.DType, t.Read[0]}, w.weights, 0, t.Len)
		},
	}
}

func (o *Optimizer) momentConversion(p *param, stored *momentLayout) conversion {
	c := conversion{param: p, operands: slices.Concat(stored.tensors, p.moments.tensors), results: p.moments.all()}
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
		groups[i], least = c.group, max(least, o.smallestTile(c.param, c.operands))
		for _, info := range c.results {
			info.Name += temporarySuffix
			temporaries = append(temporaries, info)
		}
	}
	pool, err := o.newPool(least, false)
	if err != nil {
		return err
	}
	defer pool.close()
	err = o.withZeros(ctx, temporaries, func() error {
		return pool.sweep(ctx, o.store, groups, func(w *worker, t swap.Tile) error {
			conversions[t.Group].fill(w, t)
			return nil
		})
	})
	for _, c := range conversions {
		for i := 0; i < len(c.results) && err == nil; i++ {
			err = o.store.Rename(c.results[i].Name+temporarySuffix, c.results[i].Name)
		}
	}
	return err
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
		_ = o.store.Delete(infos[i].Name) // it fails only on a store that can commit nothing
	}
	return err
}
