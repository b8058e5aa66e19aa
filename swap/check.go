package swap

import (
	"context"
	"errors"
	"fmt"

	"github.com/nvmeaio/nvmeaio/internal/tensor"
	"github.com/nvmeaio/nvmeaio/swap/internal/catalog"
	"github.com/nvmeaio/nvmeaio/swap/internal/transfer"
)

// Check reads the whole store and verifies every tensor, current, committed or
// in a snapshot, both superblocks, both copies of each catalog page, and that
// each block of the file has exactly one use. On a view it verifies the view's
// own tensors and pages. It changes nothing, and commits wait for it, so progress
// must not commit. It is refused during a sweep that updates.
//
// It has three outcomes. Nil means that the store is sound. Damage matches
// ErrCorrupt: Check goes on after it, and joins one *Error for each finding.
// Those for which Error.Tensor reports a name are the current or committed tensors
// that cannot be read, and the message of any finding names the snapshots that it
// affects. An error that matches ErrIncompleteCheck means that it could not look
// at everything.
func (s *Store) Check(ctx context.Context, progress Progress) error {
	v := &verifier{store: s, ctx: ctx, count: counter{progress: progress}}
	var findings []error
	err := s.begin(ctx, reading)
	if err == nil {
		defer s.end()
		findings, err = s.catalog.Check(ctx, v)
	}
	for i, finding := range findings {
		findings[i] = s.wrap("check", asDamage(finding))
	}
	if err == nil {
		v.count.finish()
		return errors.Join(findings...)
	}
	err = s.wrap("check", fmt.Errorf("%w: %w", ErrIncompleteCheck, err))
	if len(findings) == 0 {
		return err
	}
	return errors.Join(append(findings, err)...)
}

// asDamage makes a finding match ErrCorrupt also if it is the disk that reports it.
func asDamage(finding error) error {
	if errors.Is(finding, ErrCorrupt) || errors.Is(finding, ErrIncompleteSweep) {
		return finding
	}
	if failed, ok := finding.(tensor.Error); ok { //nolint:errorlint // only the outermost one becomes the Name
		return tensor.Failed(failed.Name, asDamage(failed.Err))
	}
	return fmt.Errorf("%w: %w", ErrCorrupt, finding)
}

// A verifier reads tensors for the catalog's check.
type verifier struct {
	store *Store
	ctx   context.Context
	count counter
}

func (v *verifier) Expect(bytes int64) { v.count.total += bytes }

func (v *verifier) Verify(hold *catalog.Hold, damaged func(i int, err error)) error {
	last := -1
	return v.store.transfers.Read(v.ctx, func(yield func(transfer.Job) bool) {
		for i := range hold.Entries {
			j := transfer.Whole(hold.Tensor(i))
			if len(j.Runs) == 0 {
				v.count.add(j.End)
				continue
			}
			j.Copy = func(p []byte, _ int64) error {
				v.count.add(int64(len(p)))
				return nil
			}
			j.Damaged = func(err error) {
				if i != last {
					last = i
					damaged(i, err)
				}
			}
			if !yield(j) {
				return
			}
		}
	})
}
