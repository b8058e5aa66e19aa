package storage

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"strings"
	"time"

	"gocloud.dev/blob"
	"gocloud.dev/gcerrors"
	"golang.org/x/sync/errgroup"
)

// A bucket is a Storage in an object store.
type bucket struct {
	blobs    *blob.Bucket
	location string // ends in a slash
	secrets  *strings.Replacer
}

const (
	// Drivers repeat a request that fails at once, but not one that breaks off or stalls.
	tries      = 4
	firstPause = 200 * time.Millisecond
	// requestTimeout is for one try of a request, which moves a few megabytes at most.
	requestTimeout = 2 * time.Minute

	pageSize = 1000
	// maxEntries bounds a listing, against a server that never ends it.
	maxEntries = 4 << 20
)

func (b *bucket) Locate(name string) string { return strings.TrimSuffix(b.location+name, "/") }

func (b *bucket) Close() error { return b.failure("close", "", b.blobs.Close()) }

// kindOf returns the standard error that stands for a driver's, or nil.
func kindOf(err error) error {
	switch gcerrors.Code(err) {
	case gcerrors.NotFound:
		return fs.ErrNotExist
	case gcerrors.AlreadyExists, gcerrors.FailedPrecondition:
		return fs.ErrExist
	case gcerrors.PermissionDenied:
		return fs.ErrPermission
	case gcerrors.InvalidArgument, gcerrors.Unimplemented:
		return fs.ErrInvalid
	}
	if errors.Is(err, errShort) {
		return io.ErrUnexpectedEOF
	}
	return nil
}

var errShort = errors.New("the object is too short")

// failure describes a driver's error. It passes nil through.
func (b *bucket) failure(op, name string, err error) error {
	if err == nil {
		return nil
	}
	kind := kindOf(err)
	if errors.Is(kind, fs.ErrNotExist) && op != "read" && op != "remove" {
		kind = nil // a missing bucket must not pass for a lack of checkpoints
	}
	return &redactedError{b.secrets.Replace(fmt.Sprintf("%s %s: %v", op, b.Locate(name), err)), kind}
}

// retry calls try until it succeeds, fails for a lasting reason, or has had its tries.
func (b *bucket) retry(ctx context.Context, op, name string, try func() error) error {
	for n := 1; ctx.Err() == nil; n++ {
		err := try()
		if err != nil && ctx.Err() != nil {
			break
		}
		if err == nil || kindOf(err) != nil || n == tries {
			return b.failure(op, name, err)
		}
		_ = Sleep(ctx, firstPause<<(n-1)) // the loop looks at ctx
	}
	return ctx.Err()
}

// request is retry with a time limit for each try.
func (b *bucket) request(ctx context.Context, op, name string, try func(context.Context) error) error {
	return b.retry(ctx, op, name, func() error {
		ctx, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		return try(ctx)
	})
}

func (b *bucket) List(ctx context.Context, dir string) (entries []Entry, _ error) {
	opts := &blob.ListOptions{Delimiter: "/"}
	if dir != "" {
		opts.Prefix = dir + "/"
	}
	for token := blob.FirstPageToken; len(token) > 0; {
		if len(entries) > maxEntries {
			return nil, b.failure("list", dir, fmt.Errorf("more than the limit of %d entries", maxEntries))
		}
		err := b.request(ctx, "list", dir, func(ctx context.Context) error {
			page, next, err := b.blobs.ListPage(ctx, token, pageSize, opts)
			if err != nil {
				return err
			}
			for _, o := range page {
				name := strings.TrimSuffix(strings.TrimPrefix(o.Key, opts.Prefix), "/")
				entries = append(entries, Entry{Name: name, Size: o.Size, Modified: o.ModTime, IsFolder: o.IsDir})
			}
			token = next
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
	return entries, nil
}

func (b *bucket) ReadAt(ctx context.Context, name string, p []byte, off int64) error {
	if len(p) == 0 {
		return ctx.Err()
	}
	return b.request(ctx, "read", name, func(ctx context.Context) error {
		r, err := b.blobs.NewRangeReader(ctx, name, off, int64(len(p)), nil)
		if err != nil {
			return err
		}
		defer r.Close()
		if r.Size() < off+int64(len(p)) {
			return errShort
		}
		_, err = io.ReadFull(r, p)
		return err
	})
}

func (b *bucket) Create(ctx context.Context, name string, data []byte) error {
	return b.request(ctx, "create", name, func(ctx context.Context) error {
		return b.blobs.WriteAll(ctx, name, data, &blob.WriterOptions{ContentType: contentType, IfNotExist: true})
	})
}

func (b *bucket) Touch(ctx context.Context, name string) error {
	return b.request(ctx, "write", name, func(ctx context.Context) error {
		return b.blobs.WriteAll(ctx, name, nil, &blob.WriterOptions{ContentType: contentType})
	})
}

func (b *bucket) Remove(ctx context.Context, dir string, names []string) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(Parallel)
	for _, name := range names {
		name = path.Join(dir, name)
		group.Go(func() error {
			err := b.request(ctx, "remove", name, func(ctx context.Context) error { return b.blobs.Delete(ctx, name) })
			if errors.Is(err, fs.ErrNotExist) {
				return nil
			}
			return err
		})
	}
	return group.Wait()
}

// RemoveFolder has nothing to do, as a bucket's folders are only parts of names.
func (b *bucket) RemoveFolder(context.Context, string) error { return nil }
