package swap

import (
	"context"
	"errors"
	"io"
	"slices"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/internal/safetensors"
	"github.com/nvmeaio/nvmeaio/internal/tensor"
	"github.com/nvmeaio/nvmeaio/swap/internal/catalog"
)

// ImportOptions are the settings of Import. The zero ImportOptions take all tensors.
type ImportOptions struct {
	// Names picks the tensors. Nil means all, and an empty list none. In a
	// folder of pieces, only these tensors have to fit together.
	Names []string

	Progress Progress
}

// Import puts the tensors of a safetensors model into the store, replacing
// those of the same names, and merges its metadata into the store's. The path
// is as for OpenSafetensors.
//
// Like Put it is all or nothing and does not commit. It checks all headers and
// takes all its space before it copies, and needs little memory.
func (s *Store) Import(ctx context.Context, path string, opts ImportOptions) error {
	if err := s.begin(ctx, writing); err != nil {
		return s.wrap("import into", err)
	}
	defer s.end()
	names := tensor.Distinct(opts.Names)
	model, err := safetensors.OpenFor(ctx, path, names)
	if err != nil {
		return modelError("import", path, err)
	}
	for _, name := range names {
		if _, _, ok := model.Find(name); !ok {
			return newError("import", path, tensor.Failed(name, catalog.ErrNoTensor))
		}
	}
	if model.Assembled() {
		return s.importPieces(ctx, model, opts.Progress)
	}

	r := &shardReader{ctx: ctx, engine: s.file.engines.first, count: counter{progress: opts.Progress}}
	defer r.close()
	u := &update{metadata: model.Metadata}
	// A model can have millions of tensors, so let go of its lists on the way.
	shards := model.Shards
	for i := range shards {
		shard := &shards[i]
		if names == nil {
			u.grow(len(shard.Entries))
		}
		for _, e := range shard.Entries {
			if _, picked := slices.BinarySearch(names, e.Name); !picked && names != nil {
				continue
			}
			start := shard.DataStart + e.Offset
			r.count.total += e.Size
			info := Info{Name: e.Name, DType: DType(e.DType), Shape: e.Shape}
			u.add(info, source{fill: func(p []byte, off int64) error { return r.read(shard, p, start+off) }})
		}
		shard.Entries = nil
	}
	return s.put(ctx, "import into", u)
}

// A shardReader reads a model's files one after another.
type shardReader struct {
	ctx    context.Context
	engine *aio.Engine
	count  counter
	shard  *safetensors.Shard
	stream *aio.StreamReader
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
