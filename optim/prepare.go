package optim

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/nvmeaio/nvmeaio/swap"
)

// load returns the counters. If a Rollback or Revert has changed the layout of the
// state, it first does again what New did.
func (o *Optimizer) load(ctx context.Context) (counters, error) {
	current := o.recordIsCurrent(ctx)
	for _, p := range o.params {
		if err := o.checkUnchanged(p); err != nil {
			return nil, err
		}
		current = current && o.stateIsCurrent(p)
	}
	if !current {
		return o.prepare(ctx)
	}
	return o.readCounters(ctx, o.record)
}

// stateIsCurrent reports whether the store has p's state as p's settings want it.
func (o *Optimizer) stateIsCurrent(p *param) bool {
	for _, info := range p.moments.all() {
		if found, _ := o.has(info); !found {
			return false
		}
	}
	if p.DType == swap.F32 {
		return true
	}
	found, err := o.has(p.stateInfo(masterName, swap.F32))
	return err == nil && found == p.hasMaster()
}

// A preparation is the changes that bring the stored state in line with the Config.
type preparation struct {
	zeros       []swap.Info
	conversions []conversion
	obsolete    []string
}

// prepare creates, resumes or converts the state, and returns the counters. It
// looks at everything before it changes anything.
func (o *Optimizer) prepare(ctx context.Context) (counters, error) {
	r, err := o.findRecord(ctx)
	if err != nil {
		return nil, err
	}
	stored, err := o.readCounters(ctx, r)
	if err != nil {
		return nil, err
	}
	places := o.enlist(r)
	c := append(slices.Clone(stored), make(counters, firstParamCounter+len(r.Params)-len(stored))...)

	var todo preparation
	for _, p := range o.params {
		place := places[p.Name]
		resumed, err := o.inspect(p, &todo)
		switch {
		case err != nil:
			return nil, err
		case !resumed && len(p.moments.tensors) > 0:
			c[place] = 0
		case !resumed || place < len(stored):
		case o.config.ImportedSteps == 0:
			return nil, fmt.Errorf("%w: no optimizer has a record of %.200q; set Config.ImportedSteps to take it over, or delete it",
				ErrState, p.moments.tensors[0].Name)
		default:
			if c[place] = o.config.ImportedSteps; r.text == nil {
				c[stepCounter] = o.config.ImportedSteps
			}
		}
	}

	// In this order, a failure leaves nothing that a later call could misread.
	err = o.convert(ctx, todo.conversions)
	if err == nil && (r.text == nil || !slices.Equal(c, stored)) {
		err = o.writeRecord(ctx, r, c)
	}
	if err == nil && len(todo.zeros) > 0 {
		err = o.store.PutZeros(ctx, todo.zeros...)
	}
	if err == nil {
		err = o.deleteAll(todo.obsolete)
	}
	if err != nil {
		return nil, err
	}
	for _, p := range o.params {
		p.counter = places[p.Name]
	}
	o.record = r
	return c, nil
}

// enlist adds the parameters that r lacks, and returns the places of all step counts.
// It sorts the new names, so that ranks agree whatever their order.
func (o *Optimizer) enlist(r *record) map[string]int {
	listed, old := make(map[string]bool), len(r.Params)
	for _, name := range r.Params {
		listed[name] = true
	}
	for _, p := range o.params {
		if !listed[p.Name] {
			r.Params = append(r.Params, p.Name)
		}
	}
	slices.Sort(r.Params[old:])
	places := make(map[string]int, len(r.Params))
	for i, name := range r.Params {
		places[name] = firstParamCounter + i
	}
	return places
}

// inspect adds to todo what p needs, and reports whether it has moments already.
func (o *Optimizer) inspect(p *param, todo *preparation) (resumed bool, _ error) {
	if _, err := o.has(p.gradSum); err != nil {
		return false, err
	}
	master := p.stateInfo(masterName, swap.F32)
	switch found, err := o.has(master); {
	case err != nil:
		return false, err
	case found && !p.hasMaster():
		todo.obsolete = append(todo.obsolete, master.Name)
	case !found && p.hasMaster():
		todo.conversions = append(todo.conversions, o.masterConversion(p))
	}

	stored, err := o.storedLayout(p)
	switch {
	case err != nil:
		return false, err
	case stored == nil:
		todo.zeros = append(todo.zeros, p.moments.all()...)
		return false, nil
	case stored.precision != p.moments.precision:
		todo.conversions = append(todo.conversions, o.momentConversion(p, stored))
		if stored.scales.Name != "" {
			todo.obsolete = append(todo.obsolete, stored.scales.Name)
		}
	}
	return true, nil
}

// storedLayout returns how the store has p's moments, or nil if it has none.
func (o *Optimizer) storedLayout(p *param) (*momentLayout, error) {
	for _, moment := range p.moments.tensors {
		info, err := o.store.Stat(moment.Name)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, err
		}
		// For an unknown dtype, the check below names the tensor.
		layout := p.layout(&o.config, Precision(max(slices.Index(momentTypes, info.DType), 0)))
		for _, want := range layout.all() {
			if found, err := o.has(want); err != nil {
				return nil, err
			} else if !found {
				return nil, fmt.Errorf("%w: there is %.200q without %.200q", ErrState, moment.Name, want.Name)
			}
		}
		return &layout, nil
	}
	return nil, nil
}

func (o *Optimizer) deleteAll(names []string) error {
	for _, name := range names {
		if err := o.store.Delete(name); err != nil {
			return err
		}
	}
	return nil
}
