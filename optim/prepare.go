package optim

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/nvmeaio/nvmeaio/swap"
)

// A preparation is the changes that bring the stored state in line with the Config.
// It is worked out in full before any of them is made.
type preparation struct {
	record *record // the optimizer's, as it is afterwards

	conversions []conversion
	obsolete    []string  // master copies and scales
	records     []*record // to be written
	emptied     []string  // the tensors of the records that those replace
	zeros       []swap.Info
}

// plan changes nothing. Its result has work to do for New, and after a Rollback or
// Revert that has changed the layout of the state.
func (o *Optimizer) plan(ctx context.Context) (*preparation, error) {
	current := o.record != nil && o.recordIsCurrent(ctx)
	for _, p := range o.params {
		if err := o.checkUnchanged(p); err != nil {
			return nil, err
		}
		current = current && o.stateIsCurrent(p)
	}
	if current {
		return &preparation{record: o.record}, o.readCounters(ctx, o.record)
	}

	g, err := o.regroup(ctx)
	if err != nil {
		return nil, err
	}
	todo := &preparation{record: g.own, emptied: g.emptied}
	hasMoments := make([]bool, len(o.params))
	for i, p := range o.params {
		if err := o.planCopies(p, g.listed[i], todo); err != nil {
			return nil, err
		}
		if hasMoments[i], err = o.planMoments(p, todo); err != nil {
			return nil, err
		}
	}
	if err := o.settleCounts(g, hasMoments); err != nil {
		return nil, err
	}
	todo.records = g.changed()
	return todo, nil
}

// carryOut makes the changes, in an order in which a failure leaves nothing that a
// later call could misread.
func (o *Optimizer) carryOut(ctx context.Context, todo *preparation) error {
	err := o.convert(ctx, todo.conversions)
	if err == nil {
		err = o.deleteAll(todo.obsolete)
	}
	if err == nil {
		err = o.writeRecords(ctx, todo.records)
	}
	if err == nil {
		err = o.deleteAll(todo.emptied)
	}
	if err == nil && len(todo.zeros) > 0 {
		err = o.store.PutZeros(ctx, todo.zeros...)
	}
	if err == nil {
		o.record = todo.record
	}
	return err
}

func (o *Optimizer) prepare(ctx context.Context) error {
	todo, err := o.plan(ctx)
	if err != nil {
		return err
	}
	return o.carryOut(ctx, todo)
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

// settleCounts makes each step count that of the moments which the store has.
func (o *Optimizer) settleCounts(g *regrouping, hasMoments []bool) error {
	c, imported, needsMoments := g.own.counters, o.config.ImportedSteps, len(o.config.momentNames()) > 0
	// Before the first step, any moments are imported, also those put after an earlier New.
	importing := imported > 0 && c[stepCounter] == 0
	if importing {
		if needsMoments && !slices.Contains(hasMoments, true) {
			return fmt.Errorf("%w: Config.ImportedSteps is set, but the store has no moments such as %.200q; put them before New",
				ErrState, o.params[0].moments.tensors[0].Name)
		}
		c[stepCounter] = imported
	}
	for i, p := range o.params {
		switch unrecorded := hasMoments[i] && !g.listed[i]; {
		case needsMoments && !hasMoments[i]:
			c[p.counter] = 0
		case unrecorded && imported == 0:
			return fmt.Errorf("%w: no optimizer has a record of %.200q; set Config.ImportedSteps to take it over, or delete it",
				ErrState, p.moments.tensors[0].Name)
		case unrecorded || importing:
			c[p.counter] = imported
		}
	}
	return nil
}

// planCopies checks p's master copy and accumulated gradients, and adds to todo
// what the master copy needs. listed says whether a stored record has p.
func (o *Optimizer) planCopies(p *param, listed bool, todo *preparation) error {
	if found, err := o.has(p.gradSum); err != nil {
		return err
	} else if found && !listed && o.record == nil { // after New, only Accumulate makes it
		return errNameTaken(p.gradSum.Name)
	}
	if p.DType == swap.F32 {
		return nil
	}
	master := p.stateInfo(masterName, swap.F32)
	switch found, err := o.has(master); {
	case err != nil:
		return err
	case !found && p.hasMaster():
		todo.conversions = append(todo.conversions, o.masterConversion(p))
	case found && !p.hasMaster():
		if !listed {
			return errNameTaken(master.Name)
		}
		todo.obsolete = append(todo.obsolete, master.Name)
	}
	return nil
}

// planMoments adds to todo what p's moments need, and reports whether the store has any.
func (o *Optimizer) planMoments(p *param, todo *preparation) (found bool, _ error) {
	stored, err := o.storedLayout(p)
	if err != nil || stored != nil && stored.precision == p.moments.precision {
		return stored != nil, err
	}
	if name := p.moments.scales.Name; name != "" && o.exists(name) {
		return false, errNameTaken(name)
	}
	if stored == nil {
		todo.zeros = append(todo.zeros, p.moments.all()...)
		return false, nil
	}
	todo.conversions = append(todo.conversions, o.momentConversion(p, stored))
	if stored.scales.Name != "" {
		todo.obsolete = append(todo.obsolete, stored.scales.Name)
	}
	return true, nil
}

// errNameTaken refuses to replace, delete or misread a tensor that may be the caller's.
func errNameTaken(name string) error {
	return fmt.Errorf("%w: the name %.200q belongs to the optimizer, which has no record of that tensor; rename or delete it", ErrState, name)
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
