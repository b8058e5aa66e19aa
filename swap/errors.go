package swap

import (
	"errors"
	"fmt"

	"github.com/nvmeaio/nvmeaio/internal/tensor"
	"github.com/nvmeaio/nvmeaio/swap/internal/catalog"
	"github.com/nvmeaio/nvmeaio/swap/internal/format"
	"github.com/nvmeaio/nvmeaio/swap/internal/transfer"
	"github.com/nvmeaio/nvmeaio/swap/internal/volume"
)

// Errors of Open. It leaves the files as they were.
var (
	// ErrLocked means that another Store, in any process, has the file open
	// and that one of the two writes.
	ErrLocked = volume.ErrLocked
	// ErrNotStore means that the file holds something else.
	ErrNotStore = format.ErrNoMagic
	// ErrNewerFormat means that the file needs a later version of this package.
	ErrNewerFormat = format.ErrNewer
	// ErrMissingMember means that a file of a store on several drives is not there.
	// It does not match fs.ErrNotExist, which means that there is no store. With
	// Options.AllowMissing it comes from reads instead, and also matches ErrCorrupt.
	ErrMissingMember = volume.ErrMissingMember
	// ErrWrongMember means that a file belongs to another store, is named twice,
	// or is an older copy of a member.
	ErrWrongMember = volume.ErrWrongMember
)

// Errors of an open store. A missing tensor or snapshot matches fs.ErrNotExist,
// a closed store fs.ErrClosed, and a nil context fs.ErrInvalid.
var (
	// ErrCorrupt means that stored bytes are not the ones that were written.
	ErrCorrupt = format.ErrCorrupt
	// ErrFull means that the store cannot grow: each drive is full, or its file
	// is at Options.MaxSize. It can still delete and commit. The message says
	// how much snapshots and readers hold.
	ErrFull = volume.ErrFull
	// ErrReadOnly refuses a change to a view, or to a store opened with Options.ReadOnly.
	ErrReadOnly = errors.New("store is open for reading only")
	// ErrUncommitted is returned by a Close that dropped changes.
	ErrUncommitted = errors.New("changes since the last Commit were dropped")
	// ErrBudget means that a pipeline's memory budget is too small for its work.
	ErrBudget = transfer.ErrBudget
	// ErrSweeping refuses a call that cannot run beside a sweep that updates.
	// The calls of a view are never refused.
	ErrSweeping = catalog.ErrSweeping
	// ErrIncompleteSweep is returned by Commit after a sweep that failed, panicked
	// or was cancelled, and by reads of a tensor that it left half updated.
	ErrIncompleteSweep = catalog.ErrIncompleteSweep
	// ErrIncompleteCheck means that Check could not look at everything, as for
	// lack of memory. It says nothing about damage.
	ErrIncompleteCheck = errors.New("the check could not be completed")
)

var errRepeated = errors.New("name is given twice")

// An Error says which call failed, on which file and for which tensor.
type Error struct {
	Op   string
	Path string
	Name string // the tensor, or "" if the failure is not one tensor's; see Tensor
	Err  error
}

// Tensor returns Name, and whether the failure is one tensor's. Unlike Name
// alone, it tells the tensor whose name is empty from no tensor.
func (e *Error) Tensor() (name string, ok bool) {
	_, marked := e.Err.(tensor.Error) //nolint:errorlint // newError leaves it outermost
	return e.Name, e.Name != "" || marked
}

func (e *Error) Error() string {
	if e.Name == "" {
		return fmt.Sprintf("swap: %s %s: %v", e.Op, e.Path, e.Err)
	}
	return fmt.Sprintf("swap: %s %s: tensor %.200q: %v", e.Op, e.Path, e.Name, e.Err)
}

// Unwrap returns the cause.
func (e *Error) Unwrap() error { return e.Err }

// newError describes a failure of op on the file at path. It passes nil through.
func newError(op, path string, err error) error {
	switch e := err.(type) { //nolint:errorlint // a wrapped one keeps its place in the message
	case nil, *Error:
		return err
	case tensor.Error:
		// Name cannot stand for the empty name, so that one stays in Err and in its message.
		if e.Name != "" {
			return &Error{Op: op, Path: path, Name: e.Name, Err: e.Err}
		}
	}
	return &Error{Op: op, Path: path, Err: err}
}

func (s *Store) wrap(op string, err error) error {
	if s.file == nil {
		return newError(op, "", err)
	}
	return newError(op, s.file.path, s.catalog.ExplainFull(err))
}
