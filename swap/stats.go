package swap

import (
	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/internal/storefile"
)

// Stats describes a store at one moment. It is a copy.
type Stats struct {
	Version     int    // of the file's format
	Generation  uint64 // grows with each commit that reaches the file
	Uncommitted bool   // whether Close would drop changes

	Tensors     int
	TensorBytes int64 // the sum of their sizes
	FileSize    int64
	FreeBytes   int64 // the part of the file that is ready for reuse

	// BytesRead and BytesWritten count all transfers since Open, padding and
	// commits included. BytesWritten is what wears the drive.
	BytesRead, BytesWritten int64

	Mode aio.Mode
}

// Stats returns the store's current figures.
func (s *Store) Stats() Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.disk == nil {
		return Stats{}
	}
	return Stats{
		Version:      storefile.Version,
		Generation:   s.root.Generation,
		Uncommitted:  s.uncommitted(),
		Tensors:      len(s.tensors),
		TensorBytes:  s.sizes.tensors,
		FileSize:     s.space.size,
		FreeBytes:    s.space.free.Total(),
		BytesRead:    s.bytesRead.Load(),
		BytesWritten: s.bytesWritten.Load(),
		Mode:         s.disk.Mode(),
	}
}
