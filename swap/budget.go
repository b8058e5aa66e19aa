package swap

import (
	"cmp"
	"fmt"

	"github.com/nvmeaio/nvmeaio/internal/extent"
)

const (
	defaultBudget = 256 << 20
	// Reading further ahead than this makes no disk faster, so a larger budget
	// is used only for tensors or tiles that need it.
	maxReadAhead = 256 << 20
)

func checkBudget(budget int64) (int64, error) {
	if budget < 0 {
		return 0, fmt.Errorf("budget of %d bytes is negative", budget)
	}
	return cmp.Or(budget, defaultBudget), nil
}

// couldReadFurther reports whether a larger budget could at least double what a
// pipeline reads ahead. If not, its waits are not blamed on the budget.
func couldReadFurther(ahead int64) bool { return ahead <= maxReadAhead/2 }

// padded returns the memory that n bytes take in a pipeline's buffer.
func (s *Store) padded(n int64) int64 { return extent.RoundUp(n, s.file.Block()) }
