// Package storage keeps files in a folder or in a bucket. It knows nothing of
// checkpoints.
package storage

import (
	"context"
	"errors"
	"io"
	"time"
)

// A Storage is a tree of files, whose names have slashes. It is safe for concurrent
// use, also by several processes, and keeps no buffer after a call has returned.
type Storage interface {
	// List returns what lies directly in dir, which is "" for the top. A folder that
	// is not there is empty. A link that cannot be followed is listed as a folder, and
	// listing it fails with ErrBrokenLink or fs.ErrPermission.
	List(ctx context.Context, dir string) ([]Entry, error)

	// ReadAt fills p. Its error matches fs.ErrNotExist if the file is not there, and
	// io.ErrUnexpectedEOF if it is too short.
	ReadAt(ctx context.Context, name string, p []byte, off int64) error

	// Write stores durably the size bytes that fill writes. It calls fill on the
	// caller's goroutine, again for each retry, and returns its error as it is.
	Write(ctx context.Context, name string, size int64, fill func(io.Writer) error) error

	// Create stores a small file at one instant, or fails with fs.ErrExist. Once the
	// call has ended, a file that can be read is durable, even after an error.
	Create(ctx context.Context, name string, data []byte) error

	// Touch makes an empty file and its folders, or sets its time to now. That need
	// not be durable.
	Touch(ctx context.Context, name string) error

	// Remove durably removes files of one folder. Those that are not there count as removed.
	Remove(ctx context.Context, dir string, names []string) error

	// RemoveFolder removes a folder if it is empty.
	RemoveFolder(ctx context.Context, dir string) error

	// Locate returns the path or the URL of name, without credentials.
	Locate(name string) string

	Close() error
}

// ErrBrokenLink does not match fs.ErrNotExist, since the files may well exist elsewhere.
var ErrBrokenLink = errors.New("a symbolic link that leads nowhere")

// An Entry is a file or a folder.
type Entry struct {
	Name     string // within its folder
	Size     int64
	Modified time.Time // by the storage's clock
	IsFolder bool
	IsLink   bool // a symbolic link; the other fields describe what it leads to
}

// Parallel is how many small requests are worth having in flight at once.
const Parallel = 16

// Sleep waits for d, or returns the error of a context that ends first.
func Sleep(ctx context.Context, d time.Duration) error {
	if d > 0 {
		select {
		case <-time.After(d):
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}
