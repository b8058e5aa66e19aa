package checkpoint

import (
	"context"
	"slices"
	"time"
)

// A State says what became of an attempt.
type State string

// The states. Only the sizes of files are looked at, so it takes Verify to rule out damage.
const (
	Complete   State = "complete"   // what Restore reads for its step
	Damaged    State = "damaged"    // the same, but a file is missing or has the wrong size, or a record is bad
	Superseded State = "superseded" // complete, but so is a later attempt of its step
	Saving     State = "saving"     // a rank is writing now
	Incomplete State = "incomplete" // ranks are missing, or disagree
	// Unreadable stands for a whole step, and has only Step, Err and the step's Folder.
	// Access is refused, a link leads nowhere, or a later release wrote it.
	Unreadable State = "unreadable"
)

// Info describes one attempt to save a step. It is a copy.
type Info struct {
	Step    int64
	Attempt string
	State   State
	Err     error // why it is neither Complete nor Superseded

	Ranks int       // 0 until one has finished
	Size  int64     // of its files
	Time  time.Time // when it began, or if it is not complete, when its last rank did

	// Folder is the path or the URL of the shards, for PyTorch's HuggingFaceStorageReader.
	Folder string
}

// List describes all attempts, by step and then by time. It reads the records of all of them.
func (r *Repo) List(ctx context.Context) (list []Info, _ error) {
	err := r.call(ctx, "list", func() error {
		steps, err := r.steps(ctx)
		if err != nil {
			return err
		}
		for _, s := range slices.Backward(steps) {
			attempts, chosen, err := r.inspect(ctx, s)
			if isUnreadable(err) {
				list = append(list, Info{Step: s.step, State: Unreadable, Err: err, Folder: r.files.Locate(stepFolder(s.step))})
			} else if err != nil {
				return err
			}
			for _, a := range attempts {
				if len(a.files) > 0 {
					list = append(list, a.info(ctx, a == chosen))
				}
			}
		}
		return ctx.Err()
	})
	if err != nil {
		return nil, err
	}
	return list, nil
}

func (a *attempt) info(ctx context.Context, chosen bool) Info {
	began := a.began()
	info := Info{Step: a.step, Attempt: a.name, Time: began.time(), Folder: a.storage.Locate(a.folder())}
	for _, f := range a.files {
		info.Size += f.Size
		info.Ranks = max(info.Ranks, f.ranks)
		if began == "" && f.Modified.After(info.Time) { // only records are left, and none can be read
			info.Time = f.Modified
		}
	}
	switch {
	case chosen:
		if info.State, info.Err = Complete, a.visibleDamage(); info.Err != nil {
			info.State = Damaged
		}
	case a.isComplete():
		info.State = Superseded
	case a.isSaving():
		info.State, info.Err = Saving, a.whyIncomplete(ctx)
	default:
		info.State, info.Err = Incomplete, a.whyIncomplete(ctx)
	}
	return info
}
