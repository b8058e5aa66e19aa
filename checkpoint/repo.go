package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/nvmeaio/nvmeaio/checkpoint/internal/storage"
)

// Beside these, a step that is not there or not complete matches fs.ErrNotExist,
// damage swap.ErrCorrupt, a checkpoint of a later release swap.ErrNewerFormat, a bad
// argument fs.ErrInvalid, and a closed Repo fs.ErrClosed.
var (
	// ErrMismatch means that the ranks of an attempt disagree, so that it cannot
	// become complete.
	ErrMismatch = errors.New("the ranks disagree")
	// ErrReshard means that a step cannot be cut exactly for that number of ranks.
	ErrReshard = errors.New("cannot restore onto this number of ranks")
)

// A Repo is the checkpoints of one training job, in a folder or a bucket.
//
// It is safe for concurrent use, also beside other processes and machines, and keeps
// none of the caller's memory after a call has returned.
type Repo struct {
	files   storage.Storage
	retries atomic.Int64

	mu      sync.Mutex
	closed  bool
	running sync.WaitGroup
	stats   Stats
}

// Open opens the repository at location, and changes nothing there. That is a folder,
// which the first Save makes, or a gocloud URL such as s3://BUCKET/FOLDER?region=R.
// The program must import the URL's driver, such as gocloud.dev/blob/s3blob.
func Open(ctx context.Context, location string) (*Repo, error) {
	return OpenWith(ctx, location, Options{})
}

// Options are the settings of OpenWith. The zero Options work.
type Options struct {
	// Logger, if set, gets warnings of fallbacks and retries, up to 10 of a kind
	// in a minute, without credentials. Its handler must not use the Repo.
	Logger *slog.Logger
}

// OpenWith is Open with settings.
func OpenWith(ctx context.Context, location string, opts Options) (*Repo, error) {
	if ctx == nil {
		return nil, fmt.Errorf("checkpoint: open: %w", errNilContext)
	}
	r := new(Repo)
	var err error
	if r.files, err = storage.Open(ctx, location, storage.Options{Logger: opts.Logger, Retries: &r.retries}); err != nil {
		return nil, fmt.Errorf("checkpoint: open: %w", err)
	}
	return r, nil
}

// Close waits for running calls, and frees the Repo's resources. To end a Save
// sooner, cancel its context first. Later calls return nil.
func (r *Repo) Close() error {
	r.mu.Lock()
	wasOpen := !r.closed && r.files != nil
	r.closed = true
	r.mu.Unlock()
	if r.running.Wait(); !wasOpen {
		return nil
	}
	return r.files.Close()
}

// call runs do unless the Repo is closed, and describes its failure as one of op.
func (r *Repo) call(ctx context.Context, op string, do func() error) (err error) {
	if r == nil || r.files == nil {
		return fmt.Errorf("checkpoint: the Repo was not returned by Open: %w", fs.ErrClosed)
	}
	switch {
	case ctx == nil:
		err = errNilContext
	case !r.enter():
		err = fs.ErrClosed
	default:
		defer r.running.Done()
		if err = ctx.Err(); err == nil {
			err = do()
		}
	}
	if err != nil {
		return fmt.Errorf("checkpoint: %s %s: %w", op, r.files.Locate(""), err)
	}
	return nil
}

func (r *Repo) enter() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.closed {
		r.running.Add(1)
	}
	return !r.closed
}

// A kindError has a message of its own, and matches a standard error whose text
// would only repeat it.
type kindError struct {
	error
	kind error
}

func (e kindError) Unwrap() []error { return []error{e.error, e.kind} }

func errorf(kind error, format string, args ...any) error {
	return kindError{fmt.Errorf(format, args...), kind}
}

var (
	errNilContext = errorf(fs.ErrInvalid, "nil context")
	errNilStore   = errorf(fs.ErrInvalid, "nil store")
)

const maxRanks = 1 << 20

// checkRank returns the number of ranks, with zero taken as one.
func checkRank(rank, ranks int) (int, error) {
	if ranks = cmp.Or(ranks, 1); ranks < 1 || ranks > maxRanks {
		return 0, errorf(fs.ErrInvalid, "%d ranks; want 1 to %d", ranks, maxRanks)
	}
	if rank < 0 || rank >= ranks {
		return 0, errorf(fs.ErrInvalid, "there is no rank %d of %d; ranks count from 0", rank, ranks)
	}
	return ranks, nil
}
