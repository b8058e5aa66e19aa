package checkpoint

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"slices"
	"time"
)

// An incomplete attempt that nothing has overtaken is abandoned after this long without a write.
const abandonedAfter = 24 * time.Hour

// Prune keeps the highest complete steps, keep of them, and removes the lower ones.
// A step that List calls Damaged does not count. It also removes attempts that a later
// one of the same step has superseded, and those that were abandoned: no rank is saving,
// and a later save has completed the same step or a higher one, or a day has passed.
//
// It leaves alone an attempt in which a rank is saving, and all files that are not a
// checkpoint's. It neither counts nor removes an Unreadable step, and reports that after
// it has pruned the others. It can run at any time, on any rank. keep must be at least 1.
func (r *Repo) Prune(ctx context.Context, keep int) error {
	return r.call(ctx, "prune", func() error {
		if keep < 1 {
			return errorf(fs.ErrInvalid, "cannot keep %d steps; keep at least 1, or delete them one by one", keep)
		}
		plan, err := r.planPrune(ctx, keep)
		if err != nil {
			return err
		}
		// Oldest first, so that a kill or a reader meanwhile never finds an old state in the place of a newer one.
		for _, a := range slices.Backward(plan.obsolete) {
			if _, err := a.removeEnded(ctx, func(file) bool { return true }); err != nil {
				return err
			}
			if err := a.removeFolders(ctx); err != nil {
				return err
			}
		}
		for _, a := range plan.kept {
			if _, err := a.removeEnded(ctx, a.isLeftOver); err != nil {
				return err
			}
		}
		return plan.unreadable
	})
}

type prunePlan struct {
	obsolete   []*attempt // newest first
	kept       []*attempt // the complete ones, to tidy
	unreadable error      // why the highest unreadable step is so
}

func (r *Repo) planPrune(ctx context.Context, keep int) (plan prunePlan, _ error) {
	steps, err := r.steps(ctx)
	if err != nil {
		return plan, err
	}
	var newest saveID // of the sound attempts at this step or a higher one
	for _, s := range steps {
		attempts, chosen, err := r.inspect(ctx, s)
		if isUnreadable(err) {
			plan.unreadable = cmp.Or(plan.unreadable, fmt.Errorf("step %d was left alone: %w", s.step, err))
			continue
		} else if err != nil {
			return plan, err
		}
		tooOld := keep == 0
		sound := !tooOld && chosen != nil && chosen.visibleDamage() == nil
		if sound {
			keep, newest = keep-1, max(newest, chosen.began())
		}
		if tooOld && len(attempts) == 0 { // as a killed removal leaves it
			if err := r.files.RemoveFolder(ctx, stepFolder(s.step)); err != nil {
				return plan, err
			}
		}
		for _, a := range slices.Backward(attempts) {
			switch {
			case a.isLink || a.isSaving():
			case sound && a == chosen:
				plan.kept = append(plan.kept, a)
			case tooOld, sound && a.isComplete(), !a.isComplete() && a.isAbandoned(newest):
				plan.obsolete = append(plan.obsolete, a)
			}
		}
	}
	return plan, nil
}

// isAbandoned is for an incomplete attempt in which no rank is saving. It may still be
// waiting for a rank that has not begun.
func (a *attempt) isAbandoned(newestComplete saveID) bool {
	isRecent := func(f file) bool { return time.Since(f.Modified) < abandonedAfter }
	return lastSave(a.files) < newestComplete || len(a.files) > 0 && !slices.ContainsFunc(a.files, isRecent)
}

// isLeftOver reports whether f is of no use to a sound attempt in which no rank is saving.
func (a *attempt) isLeftOver(f file) bool {
	if f.kind == dataFile {
		return f.rank >= len(a.records) || f.id != a.records[f.rank].ID
	}
	return f.kind != recordFile
}

// Delete removes all attempts of a step, as for the steps after a loss spike. A Save of
// that step which is under way fails, so wait for it or cancel it first. A step without
// files matches fs.ErrNotExist.
func (r *Repo) Delete(ctx context.Context, step int64) error {
	return r.call(ctx, fmt.Sprintf("delete step %d of", step), func() error {
		steps, err := r.steps(ctx)
		if err != nil {
			return err
		}
		i := slices.IndexFunc(steps, func(s stepEntry) bool { return s.step == step })
		if i < 0 {
			return errNoStep
		}
		found, err := r.deleteOnce(ctx, steps[i])
		if err == nil && !found {
			return errNoStep
		}
		if err == nil { // a Save may have written its record while its data was being removed
			_, err = r.deleteOnce(ctx, steps[i])
		}
		return err
	})
}

func (r *Repo) deleteOnce(ctx context.Context, s stepEntry) (found bool, _ error) {
	attempts, _, err := r.inspect(ctx, s)
	if err != nil {
		return false, err
	}
	if slices.ContainsFunc(attempts, func(a *attempt) bool { return a.isLink }) {
		return false, errorf(fs.ErrInvalid, "%s or a folder in it is a symbolic link, whose files are not this repository's to remove", stepFolder(s.step))
	}
	for _, a := range attempts { // oldest first, as in Prune
		if err := a.remove(ctx, a.files); err != nil {
			return false, err
		}
		if err := a.removeFolders(ctx); err != nil {
			return false, err
		}
	}
	return lastWithFiles(attempts) != nil, nil
}
