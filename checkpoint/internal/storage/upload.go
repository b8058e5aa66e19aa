package storage

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"gocloud.dev/blob"
)

const contentType = "application/octet-stream"

const (
	maxParts     = 10_000 // of one object in S3
	minPartSize  = 8 << 20
	uploadMemory = 64 << 20 // for the parts in flight, unless two of them are more

	// An upload that takes no data for this long has stalled.
	stallTimeout = 5 * time.Minute
	// A failed upload has this long to finish its parts in flight, and to abort.
	abortTimeout = 20 * time.Second
)

// partsFor returns the size of the parts of an upload, and how many go at once.
func partsFor(size int64) (partSize, parallel int) {
	partSize = int(max(minPartSize, size/maxParts+1))
	return partSize, max(uploadMemory/partSize, 2)
}

var errAborted = errors.New("the upload was aborted")

func (b *bucket) Write(ctx context.Context, name string, size int64, fill func(io.Writer) error) error {
	var fillErr error
	err := b.retry(ctx, "write", name, func() (err error) {
		fillErr, err = b.upload(ctx, name, size, fill)
		return err
	})
	if fillErr != nil {
		return fillErr
	}
	return err
}

// upload makes one try, and returns the failure of fill or else that of the bucket.
//
// It does not stop the driver through its context: S3's driver would send the abort
// with that cancelled context, and the parts would stay stored. A reader that fails
// makes it abort properly.
func (b *bucket) upload(ctx context.Context, name string, size int64, fill func(io.Writer) error) (fillErr, err error) {
	driverCtx, giveUp := context.WithCancelCause(context.WithoutCancel(ctx))
	defer giveUp(nil)
	r, w := io.Pipe()
	ended := make(chan struct{})
	var uploadErr error
	go func() {
		defer close(ended)
		opts := &blob.WriterOptions{ContentType: contentType}
		opts.BufferSize, opts.MaxConcurrency = partsFor(size)
		uploadErr = b.blobs.Upload(driverCtx, name, r, opts)
		_ = r.CloseWithError(errAborted) // never fails
	}()
	abort := func() {
		_ = w.CloseWithError(errAborted) // never fails
		select {
		case <-ended:
		case <-time.After(abortTimeout):
			giveUp(errAborted)
			<-ended
		}
	}
	defer abort() // in case fill panics
	defer context.AfterFunc(ctx, abort)()

	// Only waits for the driver count as a stall, since fill may be slow on purpose.
	stalled := time.AfterFunc(stallTimeout, func() { giveUp(fmt.Errorf("no progress for %v", stallTimeout)) })
	stalled.Stop()
	out := &watchedWriter{write: func(p []byte) (int, error) {
		stalled.Reset(stallTimeout)
		defer stalled.Stop()
		return w.Write(p)
	}}
	if err := fill(out); err != nil && out.err == nil {
		return err, nil
	} else if err == nil {
		_ = w.Close() // never fails
	}
	stalled.Reset(stallTimeout)
	defer stalled.Stop()
	<-ended
	if cause := context.Cause(driverCtx); cause != nil && uploadErr != nil {
		return nil, cause
	} else if uploadErr == nil && out.err != nil {
		return nil, out.err
	}
	return nil, uploadErr
}

// A watchedWriter keeps its failure, so that a failed write can be told from a
// failure of the function that was writing.
type watchedWriter struct {
	write func(p []byte) (int, error)
	err   error
}

func (w *watchedWriter) Write(p []byte) (n int, _ error) {
	n, w.err = w.write(p)
	return n, w.err
}
