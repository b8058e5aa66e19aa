package tensor

import "fmt"

// Refusef returns an error that matches kind, such as fs.ErrExist, without adding
// its words, which would mislead where no file is meant.
func Refusef(kind error, format string, args ...any) error {
	return refusal{kind, fmt.Sprintf(format, args...)}
}

type refusal struct {
	kind    error
	message string
}

func (r refusal) Error() string { return r.message }
func (r refusal) Unwrap() error { return r.kind }
