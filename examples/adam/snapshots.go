package main

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

const snapshotPrefix = "step-"

// commit makes a step durable, and keeps the last few steps as snapshots.
func (t *offloaded) commit(ctx context.Context, step int) error {
	if t.keep == 0 {
		return t.store.Commit(ctx)
	}
	if err := t.store.CommitAs(ctx, fmt.Sprint(snapshotPrefix, step)); err != nil {
		return err
	}
	return t.prune(ctx, step)
}

// prune deletes the snapshots of all steps but the last few up to done. Those of
// later steps are from a run that a revert has abandoned.
func (t *offloaded) prune(ctx context.Context, done int) error {
	kept := 0
	for _, s := range slices.Backward(t.store.Snapshots()) {
		number, isStep := strings.CutPrefix(s.Name, snapshotPrefix)
		step, err := strconv.Atoi(number)
		switch {
		case !isStep || err != nil: // the user's own
		case step <= done && kept < t.keep:
			kept++
		default:
			if err := t.store.DeleteSnapshot(ctx, s.Name); err != nil {
				return err
			}
		}
	}
	return nil
}
