package swap

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/nvmeaio/nvmeaio/internal/storefile"
)

// Errors of Open. It leaves the file as it was.
var (
	// ErrLocked means that another Store, in any process, has the file open
	// and that one of the two writes.
	ErrLocked = errors.New("store is locked by another user of the file")
	// ErrNotStore means that the file holds something else.
	ErrNotStore = storefile.ErrNoMagic
	// ErrNewerFormat means that the file needs a later version of this package.
	ErrNewerFormat = storefile.ErrNewer
)

// Errors of an open store. A missing tensor matches fs.ErrNotExist, and a
// closed store fs.ErrClosed.
var (
	// ErrCorrupt means that stored bytes are not the ones that were written.
	ErrCorrupt = storefile.ErrCorrupt
	// ErrFull means that the store cannot grow: the disk is full, or the store
	// is at Options.MaxSize. It can still delete and commit.
	ErrFull = errors.New("store is full")
	// ErrReadOnly refuses a change to a store opened with Options.ReadOnly.
	ErrReadOnly = errors.New("store is open for reading only")
	// ErrUncommitted is returned by a Close that dropped changes.
	ErrUncommitted = errors.New("changes since the last Commit were dropped")
)

var (
	errNoTensor = fmt.Errorf("no such tensor: %w", fs.ErrNotExist)
	errRepeated = errors.New("name is given twice")
)

// An Error says which call failed, on which file and for which tensor.
type Error struct {
	Op   string
	Path string
	Name string // the tensor, or "" if the failure is not one tensor's
	Err  error
}

func (e *Error) Error() string {
	if e.Name == "" {
		return fmt.Sprintf("swap: %s %s: %v", e.Op, e.Path, e.Err)
	}
	return fmt.Sprintf("swap: %s %s: tensor %.200q: %v", e.Op, e.Path, e.Name, e.Err)
}

// Unwrap returns the cause.
func (e *Error) Unwrap() error { return e.Err }

// A tensorError carries a tensor's name up to the call that makes the Error.
type tensorError struct {
	name string
	err  error
}

func (e tensorError) Error() string { return fmt.Sprintf("tensor %.200q: %v", e.name, e.err) }
func (e tensorError) Unwrap() error { return e.err }

// newError describes a failure of op on the file at path. It passes nil through.
func newError(op, path string, err error) error {
	switch e := err.(type) { //nolint:errorlint // a wrapped one keeps its place in the message
	case nil, *Error:
		return err
	case tensorError:
		return &Error{Op: op, Path: path, Name: e.name, Err: e.err}
	}
	return &Error{Op: op, Path: path, Err: err}
}

func (s *Store) wrap(op string, err error) error { return newError(op, s.path, err) }
