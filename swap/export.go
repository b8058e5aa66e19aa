package swap

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/internal/safetensors"
)

// ExportOptions are the settings of Export. The zero ExportOptions write all
// tensors, as they are, to one file.
type ExportOptions struct {
	// Names picks the tensors. Nil means all but the scratch ones, and an
	// empty list none.
	Names []string

	// ShardSize, unless it is zero, asks for shards with an index, each with at
	// most that many bytes of tensors. A larger tensor gets a shard to itself.
	// A tensor X.weight shares its shard with those named X.weight.*.
	ShardSize int64

	// Progress counts the bytes of the tensors as they are written.
	Progress Progress

	// Include and Exclude are as in ImportOptions, for the names in the store.
	// Include picks no scratch tensor.
	Include, Exclude []string

	// StripPrefix is taken off the names that begin with it. At least one must.
	StripPrefix string

	// DType is as in ImportOptions.
	DType DType

	// Metadata goes into the files beside the store's, and wins over it.
	Metadata map[string]string

	// Variant gives the files the names of a variant, such as model.fp16.safetensors for "fp16".
	Variant string

	// Like is the folder that the model came from. The export is then a folder with
	// copies of its small files, such as the config and the tokenizer, and with the
	// same names for the weights. After a cast, the config states the new dtype.
	Like string

	// Warn, if set, is told what may not be as the user meant, on the caller's
	// goroutine, once the export has succeeded.
	Warn func(Warning)
}

// Export writes the store's metadata and tensors, as they are at one instant
// and whether committed or not, as safetensors. It checks every byte and needs
// little memory. The same contents always give the same files. During a sweep
// that updates it fails with ErrSweeping, so export a view from Snapshot instead.
//
// The path names the file. Shards lie beside it and take their names from it.
// If the path is a folder or ends in a slash, or if there is a ShardSize, a
// Variant or Like and it does not end in .safetensors or .index.json, the model
// goes into that folder as model.safetensors, or as shards of that name. Another
// name that ends in .json is refused, as it would be read back as an index.
// Missing folders are made.
//
// Shards and the files of a folder get the metadata "format": "pt", unless there
// is a format already, because transformers and accelerate need one.
//
// After a failure, a kill or a power loss the path leads to the old model or
// the new one, whole. Export refuses to replace a store. It fails with fs.ErrExist
// if the path is one shard of a model, or a folder whose usual loader would take
// other weights than the new ones.
func (s *Store) Export(ctx context.Context, path string, opts ExportOptions) error {
	return s.export(ctx, opts, func(x *export) (err error) {
		out := safetensors.Output{
			Path: path, ShardSize: opts.ShardSize, Variant: opts.Variant, Tensors: x.entries, Metadata: x.metadata, Format: "pt", Spare: s.spare,
			WriteFile: fileWriter(ctx, s.file.engines.first, func(w *aio.StreamWriter, l safetensors.Layout) error { return x.writeFile(ctx, w, l) }),
		}
		if opts.Like != "" {
			if out.Like, err = safetensors.OpenOriginal(ctx, opts.Like, opts.Variant, opts.DType != ""); err != nil {
				return err
			}
		}
		if err := out.Write(); err != nil {
			return err
		}
		tell(opts.Warn, out.Warnings)
		return nil
	})
}

// ExportTo is Export of one file to w, such as a pipe. Every byte that w gets has
// been checked, but after an error w has only the start of the file. The options
// that name files are refused: ShardSize, Variant and Like.
func (s *Store) ExportTo(ctx context.Context, w io.Writer, opts ExportOptions) error {
	switch {
	case w == nil:
		return s.wrap("export", errors.New("nil Writer"))
	case opts.ShardSize != 0 || opts.Variant != "" || opts.Like != "":
		return s.wrap("export", fmt.Errorf("a stream is one file without a name, so it cannot have shards or a variant, or be like a folder: %w", fs.ErrInvalid))
	}
	return s.export(ctx, opts, func(x *export) error {
		files, err := safetensors.Plan(x.entries, x.metadata, 0)
		if err != nil {
			return err
		}
		return x.writeFile(ctx, w, files[0])
	})
}

// export runs write while the tensors that opts pick are held.
func (s *Store) export(ctx context.Context, opts ExportOptions, write func(*export) error) error {
	return s.call(ctx, "export", reading, func() error {
		x, err := s.beginExport(ctx, opts)
		if err != nil {
			return err
		}
		defer x.hold.Release()
		if err := write(x); err != nil {
			return err
		}
		tellOfTensors(opts.Warn, WarnMismatch, fmt.Sprintf("tensors without the prefix %q keep their names", opts.StripPrefix), x.unstripped)
		x.casts.report(opts.Warn)
		return nil
	})
}

// spare knows the store's own files even if their start is damaged.
func (s *Store) spare(path string) error {
	other, otherErr := os.Stat(path)
	for _, m := range s.file.Members() {
		if own, err := os.Stat(m.Name); !s.file.Temporary() && err == nil && otherErr == nil && os.SameFile(own, other) {
			return errors.New("it is the store itself")
		}
	}
	return spareStores(path)
}
