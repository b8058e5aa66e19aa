package swap

import (
	"fmt"
	"maps"
	"unicode/utf8"

	"github.com/nvmeaio/nvmeaio/internal/storefile"
)

// Metadata returns a copy of the store's string pairs. They commit and roll
// back with the tensors, so they are the place for a step number.
func (s *Store) Metadata() map[string]string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.metadata)
}

// SetMetadata sets one pair. Both strings must be UTF-8, and all pairs
// together can hold 100,000,000 bytes.
func (s *Store) SetMetadata(key, value string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	err := s.writable()
	if err == nil {
		err = s.install(nil, map[string]string{key: value})
	}
	return s.wrap("set metadata of", err)
}

// DeleteMetadata removes a pair, if it is there.
func (s *Store) DeleteMetadata(key string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.writable(); err != nil {
		return s.wrap("delete metadata of", err)
	}
	if value, ok := s.metadata[key]; ok {
		delete(s.metadata, key)
		s.resizeMetadata(-storefile.PairSize(key, value))
	}
	return nil
}

// The methods below need the store's mutex.

// metadataGrowth returns what setting pairs would add to the index.
func (s *Store) metadataGrowth(pairs map[string]string) (n int64, err error) {
	for key, value := range pairs {
		if !utf8.ValidString(key) || !utf8.ValidString(value) {
			return 0, fmt.Errorf("metadata %.200q is not valid UTF-8", key)
		}
		n += storefile.PairSize(key, value)
		if old, ok := s.metadata[key]; ok {
			n -= storefile.PairSize(key, old)
		}
	}
	if total := s.sizes.metadata + n; total > storefile.MaxMetadataSize {
		return 0, fmt.Errorf("metadata would take %d bytes; the limit is %d", total, storefile.MaxMetadataSize)
	}
	return n, nil
}

func (s *Store) setMetadata(pairs map[string]string) {
	for key, value := range pairs {
		old, ok := s.metadata[key]
		if !ok {
			s.resizeMetadata(storefile.PairSize(key, value))
		} else if old != value {
			s.resizeMetadata(int64(len(value) - len(old)))
		}
		s.metadata[key] = value
	}
}

func (s *Store) resizeMetadata(n int64) {
	s.sizes.metadata += n
	s.sizes.index += n
	s.changes++
	s.metadataCopy = nil
}
