package swap

import "github.com/nvmeaio/nvmeaio/internal/storefile"

// An entry is one value of a tensor. Its chunks are freed when the last
// reference goes: that of the current set, of a commit, or of a call.
type entry struct {
	storefile.Tensor
	scratch bool

	// Guarded by the store's mutex. Chunks change only while no one else looks.
	refs     int
	readers  int   // the references that belong to calls
	place    int   // in Store.current, while it is there
	unusable error // why the current value cannot be read
}

// newEntry keeps info.Shape.
func newEntry(info Info, size int64) *entry {
	return &entry{
		Tensor: storefile.Tensor{
			Name: info.Name, DType: string(info.DType), Shape: info.Shape, Size: size,
			Chunks: make([]storefile.Chunk, storefile.ChunkCount(size)),
		},
		scratch: info.Scratch,
	}
}

func (e *entry) info() Info {
	return Info{Name: e.Name, DType: DType(e.DType), Shape: e.Shape, Scratch: e.scratch}.clone()
}

// chunksAt returns the chunks that hold n bytes at off, a chunk border.
func (e *entry) chunksAt(off, n int64) []storefile.Chunk {
	return e.Chunks[off/chunkSize:][:storefile.ChunkCount(n)]
}

// indexSize returns what e adds to the index. It accepts a nil entry.
func (e *entry) indexSize() int64 {
	if e == nil || e.scratch {
		return 0
	}
	return e.RecordSize()
}

// unref needs the store's mutex, as does set.
func (s *Store) unref(e *entry) {
	if e.refs--; e.refs == 0 {
		s.space.releaseChunks(e.Chunks, e.Size)
	}
}

// set makes e the current value of name, or deletes the name if e is nil.
func (s *Store) set(name string, e *entry) {
	old := s.tensors[name]
	if old.indexSize() > 0 || e.indexSize() > 0 {
		s.changes++
	}
	s.sizes.index += e.indexSize() - old.indexSize()
	if old != nil {
		last := len(s.current) - 1
		s.current[old.place], s.current[last].place = s.current[last], old.place
		s.current[last], s.current = nil, s.current[:last]
	}
	if e == nil {
		delete(s.tensors, name)
	} else {
		e.refs++
		s.tensors[name], e.place, s.current = e, len(s.current), append(s.current, e)
		s.sizes.tensors += e.Size
	}
	if old != nil {
		s.sizes.tensors -= old.Size
		s.unref(old)
	}
}
