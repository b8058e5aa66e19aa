package safetensors

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/nvmeaio/nvmeaio/internal/textfile"
)

// The names that Hugging Face's tools give a model's files.
const (
	extension   = ".safetensors"
	indexSuffix = ".index.json"
	defaultName = "model" + extension
)

var numberedShard = regexp.MustCompile(`-(\d{5,})-of-(\d{5,})\.safetensors$`)

// A Model is the headers of one file or of a set of shards. It holds no file open.
type Model struct {
	Shards   []Shard
	Metadata map[string]string // where shards disagree, the first one's value
	places   map[string]place
	pieces   map[string][]Piece // of the tensors that have several
	total    counts
}

type place struct {
	shard, entry int32
	listed       bool // the index puts the tensor here
}

// A Shard is one file of a model. Its Entries are those that the model takes from it.
// A tensor of several pieces is an entry, with its whole shape and size, of the shard that has the first.
type Shard struct {
	*Header
	Path string
	stat fs.FileInfo
}

// Open reads the headers of the model at path: a file, an index whose name
// ends in .json, or a folder.
func Open(ctx context.Context, path string) (*Model, error) { return OpenFor(ctx, path, nil) }

// OpenFor is Open for a caller that needs only the tensors with the given sorted
// names, or all if that is nil. Of a folder of pieces it leaves the others out,
// whether they fit together or not.
func OpenFor(ctx context.Context, path string, names []string) (*Model, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	dir := path
	var loose []string
	if info.IsDir() {
		if path, loose, err = find(dir); err != nil {
			return nil, err
		}
	}
	m := &Model{Metadata: make(map[string]string)}
	if loose != nil {
		err = m.openLoose(ctx, dir, loose, names)
	} else if readsAsIndex(path) {
		err = m.openIndex(ctx, path)
	} else if err = m.add(path); err == nil {
		m.locate()
	}
	if err != nil {
		return nil, err
	}
	return m, nil
}

func readsAsIndex(path string) bool { return strings.EqualFold(filepath.Ext(path), ".json") }

// Find returns the named tensor and the number of its shard.
func (m *Model) Find(name string) (e Entry, shard int, ok bool) {
	p, ok := m.places[name]
	if !ok {
		return Entry{}, 0, false
	}
	return m.Shards[p.shard].Entries[p.entry], int(p.shard), true
}

// CheckUnchanged fails if the file at Path is no longer the one that the header came from.
func (s Shard) CheckUnchanged() error {
	now, err := os.Stat(s.Path)
	if err == nil && (!os.SameFile(now, s.stat) || now.Size() != s.stat.Size() || !now.ModTime().Equal(s.stat.ModTime())) {
		err = about(s.Path, errors.New("the file changed while it was being read"))
	}
	return err
}

func about(path string, err error) error { return &fs.PathError{Op: "read", Path: path, Err: err} }

// statRegular keeps a pipe from holding up the open that follows.
func statRegular(path string) (fs.FileInfo, error) {
	info, err := os.Stat(path)
	if err == nil && !info.Mode().IsRegular() {
		err = about(path, errors.New("not a regular file"))
	}
	return info, err
}

func (m *Model) add(path string) error {
	info, err := statRegular(path)
	if err != nil {
		return err
	}
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	h, err := readHeader(f, info.Size(), &m.total)
	if err != nil {
		return about(path, err)
	}
	for key, value := range h.Metadata {
		if _, ok := m.Metadata[key]; !ok {
			m.Metadata[key] = value
		}
	}
	if h.Metadata = nil; len(m.Metadata) > MaxMetadata {
		return about(path, fmt.Errorf("the shards have more than the limit of %d metadata keys", MaxMetadata))
	}
	m.Shards = append(m.Shards, Shard{h, path, info})
	return nil
}

// locate fills places, and returns the names that several shards hold.
func (m *Model) locate() (repeated map[string][]place) {
	count := 0
	for _, s := range m.Shards {
		count += len(s.Entries)
	}
	m.places, repeated = make(map[string]place, count), make(map[string][]place)
	for i, s := range m.Shards {
		for j, e := range s.Entries {
			p := place{shard: int32(i), entry: int32(j)}
			if _, ok := m.places[e.Name]; ok {
				repeated[e.Name] = append(repeated[e.Name], p)
			} else {
				m.places[e.Name] = p
			}
		}
	}
	return repeated
}

func readIndex(path string) (*index, error) {
	if _, err := statRegular(path); err != nil {
		return nil, err
	}
	text, err := textfile.Read(path, MaxHeader)
	if err != nil {
		return nil, err
	}
	x, err := parseIndex(text)
	if err != nil {
		return nil, about(path, fmt.Errorf("bad shard index: %w", err))
	}
	return x, nil
}

func (m *Model) openIndex(ctx context.Context, path string) error {
	x, err := readIndex(path)
	if err != nil {
		return err
	}
	dir, _ := filepath.Split(path)
	var headers int64
	for i, name := range x.shards {
		if err := ctx.Err(); err != nil {
			return err
		}
		switch err := m.add(dir + name); {
		case errors.Is(err, fs.ErrNotExist):
			return about(path, fmt.Errorf("shard %q is missing: %w", name, fs.ErrNotExist))
		case err != nil:
			return err
		}
		if headers += m.Shards[i].DataStart; headers > MaxHeaders {
			return about(path, fmt.Errorf("the shards' headers pass the limit of %d bytes in all", MaxHeaders))
		}
	}
	if err := m.follow(x); err != nil {
		return about(path, err)
	}
	return nil
}

// follow checks the shards against the index. A tensor that it leaves out
// still belongs to the model, and of one that several shards hold it picks one.
func (m *Model) follow(x *index) error {
	repeated := m.locate()
	err := x.each(func(name, shard string) error {
		number, _ := slices.BinarySearch(x.shards, shard)
		inShard := func(p place) bool { return int(p.shard) == number }
		p, ok := m.places[name]
		if p.listed {
			return fmt.Errorf("the index lists tensor %q twice", name)
		}
		if i := slices.IndexFunc(repeated[name], inShard); i >= 0 {
			p = repeated[name][i]
		}
		if !ok || !inShard(p) {
			return fmt.Errorf("tensor %q is missing from shard %q, where the index puts it", name, shard)
		}
		p.listed = true
		m.places[name] = p
		return nil
	})
	if err != nil || len(repeated) == 0 {
		return err
	}
	for i, s := range m.Shards {
		kept := s.Entries[:0]
		for _, e := range s.Entries {
			if p := m.places[e.Name]; int(p.shard) == i {
				kept = append(kept, e)
			} else if !p.listed {
				return fmt.Errorf("tensor %q is in shards %q and %q, and the index does not say which counts", e.Name, x.shards[p.shard], x.shards[i])
			}
		}
		s.Entries = kept
	}
	m.locate()
	return nil
}

// inside joins without cleaning, which would change where "link/.." leads.
func inside(dir, name string) string {
	return strings.TrimSuffix(dir, string(filepath.Separator)) + string(filepath.Separator) + name
}

// find returns the file or index that stands for the model in a folder. If
// the names alone do not tell, it returns those of its safetensors files instead.
func find(dir string) (path string, loose []string, err error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return "", nil, err
	}
	var files, indexes []string
	hint := ""
	for _, e := range entries {
		switch name := e.Name(); {
		case name[0] == '.':
		case e.IsDir():
			if name == "snapshots" {
				hint = "; name one of the folders in its snapshots folder"
			}
		case strings.HasSuffix(name, extension):
			files = append(files, name)
		case strings.HasSuffix(name, extension+indexSuffix):
			indexes = append(indexes, name)
		case hint == "" && slices.Contains([]string{".bin", ".pt", ".pth", ".ckpt", ".gguf"}, filepath.Ext(name)):
			hint = fmt.Sprintf("; convert %q first", name)
		}
	}
	if slices.Contains(indexes, defaultName+indexSuffix) {
		indexes = []string{defaultName + indexSuffix}
	}
	if slices.Contains(files, defaultName) {
		// As in transformers, this file goes before an index, unless it is one of its shards.
		for _, name := range indexes {
			x, err := readIndex(inside(dir, name))
			if err != nil {
				return "", nil, err
			}
			if slices.Contains(x.shards, defaultName) {
				return inside(dir, name), nil, nil
			}
		}
		return inside(dir, defaultName), nil, nil
	}
	if len(indexes) > 0 {
		return inside(dir, indexes[0]), nil, checkOneModel(dir, indexes)
	}
	if len(files) == 0 {
		return "", nil, about(dir, fmt.Errorf("the folder has no .safetensors file or index%s", hint))
	}
	return "", files, nil
}

// checkOneModel fails unless files is one file or index that is a model by itself.
func checkOneModel(dir string, files []string) error {
	if n := numberedShard.FindStringSubmatch(files[0]); n != nil && strings.TrimLeft(n[2], "0") != "1" {
		return about(dir, fmt.Errorf("%q is one of several shards, but the folder has no index", files[0]))
	}
	if len(files) > 1 {
		return about(dir, fmt.Errorf("the folder has %d models, such as %q and %q; name the one you mean", len(files), files[0], files[1]))
	}
	return nil
}
