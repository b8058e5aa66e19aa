package swap

import (
	"time"

	"github.com/nvmeaio/nvmeaio/swap/internal/transfer"
)

// Times says what has held up the callers of a store. It is a copy.
//
// No moment of a call is counted twice, and work in the background counts only
// while a caller waits for it. A sweep's time is divided as its workers have spent
// theirs, and a wait for asynchronous calls as those have. So for one caller the sum is the
// time of its calls, less their bookkeeping, the growing of files and the pinning of memory.
type Times struct {
	// ReadWait and WriteWait were spent waiting for the drives.
	ReadWait, WriteWait time.Duration

	// BudgetWait is the further waiting in a sweep, a Prefetch or a WriteBehind that
	// a larger budget would have saved, because the drives were idle or had only
	// short queues. It is an estimate, and its sum with the two above is exact.
	BudgetWait time.Duration

	// Function was spent in the caller's code: a sweep's function, a Reader, a Writer
	// or a copy hook. It includes the other side of the copy in Import, Export and
	// Compact, but not the body of a Prefetch loop.
	Function time.Duration

	Checksums time.Duration

	// Commits was spent in Commit, CommitAs, Revert and DeleteSnapshot.
	Commits time.Duration
}

// Times returns the sums since the store was opened. A view has its own, so a
// checkpoint in the background does not add to those of training.
func (s *Store) Times() (t Times) {
	if s.file != nil {
		t.add(s.times.Split())
	}
	return t
}

func (t *Times) add(spent transfer.Split) {
	t.ReadWait += spent[transfer.ReadWait]
	t.WriteWait += spent[transfer.WriteWait]
	t.BudgetWait += spent[transfer.BudgetWait]
	t.Function += spent[transfer.Function]
	t.Checksums += spent[transfer.Checksums]
	t.Commits += spent[transfer.Commit]
}
