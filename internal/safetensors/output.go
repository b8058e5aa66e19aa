package safetensors

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/nvmeaio/nvmeaio/internal/atomicfile"
)

// An Output is a model to be written.
type Output struct {
	// Path is a file, an index or a folder. A folder is a path that is one
	// already or ends in a slash, or, with a ShardSize, any without the
	// extension of a file or an index.
	Path      string
	ShardSize int64 // as in Plan
	Tensors   []Entry
	Metadata  map[string]string

	// Spare, if set, is asked about each existing file that would be replaced
	// or removed. An error from it stops Write before any change.
	Spare func(path string) error
	// WriteFile creates or replaces one file, atomically and durably.
	WriteFile func(path string, l Layout) error

	afterStep func() // lets tests look at each state that a kill could leave
}

// Write writes the model. At every instant the path leads to the model that
// was there before or to the new one, whole.
func (o *Output) Write() error {
	if o.ShardSize < 0 {
		return fmt.Errorf("negative shard size: %w", fs.ErrInvalid)
	}
	if o.Path == "" {
		return fmt.Errorf("the path is empty: %w", fs.ErrInvalid)
	}
	if err := o.spare(o.Path); err != nil {
		return err
	}
	files, err := Plan(o.Tensors, o.Metadata, o.ShardSize)
	if err != nil {
		return err
	}
	info, err := os.Stat(o.Path)
	dir, name := filepath.Split(o.Path)
	isIndex := strings.HasSuffix(name, indexSuffix)
	f := folder{Output: o, files: files, sharded: o.ShardSize > 0}
	switch {
	case name == "" || err == nil && info.IsDir() || f.sharded && !isIndex && !strings.HasSuffix(name, extension):
		f.dir, f.single = o.Path, defaultName
	case isIndex || f.sharded:
		f.dir, f.single = cmp.Or(dir, "."), strings.TrimSuffix(name, indexSuffix)
		f.sharded, f.keepSingle = true, isIndex
		return f.write()
	case readsAsIndex(name):
		return fmt.Errorf("%q would be read back as a shard index; end the name in %s, or in %s for an index: %w", name, extension, extension+indexSuffix, fs.ErrInvalid)
	default:
		return o.WriteFile(o.Path, files[0])
	}
	made := os.Mkdir(f.dir, 0o777)
	if made != nil && !errors.Is(made, fs.ErrExist) {
		return made
	}
	switch err = f.write(); {
	case made == nil && err != nil:
		_ = os.Remove(f.dir) // fails, rightly, if the model got there
	case made == nil:
		err = atomicfile.SyncDir(inside(f.dir, ".."))
	}
	return err
}

func (o *Output) spare(path string) error {
	if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() && o.Spare != nil {
		if err := o.Spare(path); err != nil {
			return &fs.PathError{Op: "replace", Path: path, Err: err}
		}
	}
	return nil
}
