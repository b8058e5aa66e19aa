package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"github.com/nvmeaio/nvmeaio/swap"
)

const snapshotPrefix = "step-"

// commit makes a step durable, and keeps the last few steps as snapshots.
func (t *offloaded) commit(ctx context.Context, step int) error {
	if t.keep == 0 {
		return t.store.Commit(ctx)
	}
	name := fmt.Sprint(snapshotPrefix, step)
	// After a revert, the abandoned run may still have this step's name.
	if err := t.store.DeleteSnapshot(ctx, name); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := t.store.CommitAs(ctx, name); err != nil {
		return err
	}
	// Snapshots of other names are the user's.
	steps := slices.DeleteFunc(t.store.Snapshots(), func(s swap.SnapshotInfo) bool {
		number, ok := strings.CutPrefix(s.Name, snapshotPrefix)
		return !ok || number == "" || strings.Trim(number, "0123456789") != ""
	})
	for _, old := range steps[:max(len(steps)-t.keep, 0)] {
		if err := t.store.DeleteSnapshot(ctx, old.Name); err != nil {
			return err
		}
	}
	return nil
}
