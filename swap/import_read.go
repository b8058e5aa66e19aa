package swap

import (
	"context"
	"errors"
	"io"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/internal/safetensors"
)

// A shardReader reads a model's files one after another.
type shardReader struct {
	ctx    context.Context
	engine *aio.Engine
	model  *safetensors.Model
	count  counter
	shard  *safetensors.Shard
	stream *aio.StreamReader
}

func (r *shardReader) add(number int, e safetensors.Entry) func(p []byte, off int64) error {
	shard := &r.model.Shards[number]
	start := shard.DataStart + e.Offset
	r.count.total += e.Size
	return func(p []byte, off int64) error { return r.read(shard, p, start+off) }
}

func (r *shardReader) read(shard *safetensors.Shard, p []byte, off int64) (err error) {
	if shard != r.shard {
		if err := r.finish(); err != nil {
			return err
		}
		if r.stream, err = r.engine.OpenStream(r.ctx, shard.Path); err != nil {
			return err
		}
		r.shard = shard
	}
	if _, err := r.stream.Seek(off, io.SeekStart); err != nil {
		return err
	}
	if _, err := io.ReadFull(r.stream, p); errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return errTruncated(shard.Path)
	} else if err != nil {
		return err
	}
	if r.count.add(int64(len(p))); r.count.done == r.count.total {
		return r.finish()
	}
	return nil
}

// finish makes sure that the bytes came from the file that the header did.
func (r *shardReader) finish() error {
	shard := r.shard
	if r.close(); shard == nil {
		return nil
	}
	return shard.CheckUnchanged()
}

func (r *shardReader) close() {
	if r.stream != nil {
		_ = r.stream.Close() // it only read
	}
	r.shard, r.stream = nil, nil
}
