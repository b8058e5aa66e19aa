package swap

import (
	"context"
	"io"
	"maps"
)

// A snapshot holds tensors as they were at one instant. It counts as a running
// call until it is released.
type snapshot struct {
	store    *Store
	entries  []*entry
	metadata map[string]string
}

// snapshot pins the named tensors, after the earlier asynchronous puts of
// those names. Nil names mean all that a commit would keep.
func (s *Store) snapshot(ctx context.Context, names []string) (*snapshot, error) {
	if err := s.awaitPutsOf(ctx, names); err != nil {
		return nil, err
	}
	v := &snapshot{store: s, entries: make([]*entry, 0, len(names))}
	err := s.begin(func() error {
		if err := s.usable(); err != nil {
			return err
		}
		if names == nil {
			if s.incomplete {
				return ErrIncompleteSweep
			}
			for _, e := range s.current {
				if !e.scratch {
					v.entries = append(v.entries, e)
				}
			}
		}
		for _, name := range names {
			e := s.tensors[name]
			if e == nil {
				return tensorError{name, errNoTensor}
			}
			v.entries = append(v.entries, e)
		}
		for _, e := range v.entries {
			if e.unusable != nil {
				return tensorError{e.Name, e.unusable}
			}
		}
		s.pin(v.entries)
		v.metadata = s.sharedMetadata()
		return nil
	})
	if err != nil {
		return nil, err
	}
	return v, nil
}

// pin and unpin need the store's mutex.
func (s *Store) pin(entries []*entry) {
	for _, e := range entries {
		e.refs++
		e.readers++
	}
}

func (s *Store) unpin(entries []*entry) {
	for _, e := range entries {
		e.readers--
		s.unref(e)
	}
}

// sharedMetadata returns a copy of the metadata that nobody may change. It
// serves all snapshots until the next change.
func (s *Store) sharedMetadata() map[string]string {
	if s.metadataCopy == nil {
		s.metadataCopy = maps.Clone(s.metadata)
	}
	return s.metadataCopy
}

func (v *snapshot) release() {
	s := v.store
	s.mu.Lock()
	s.unpin(v.entries)
	s.mu.Unlock()
	s.end()
}

// read puts each entry into the memory of the tensor at its place.
func (v *snapshot) read(ctx context.Context, tensors []Tensor) error {
	var devices []onDevice
	f := v.store.newFlow(ctx, false)
	return f.run(func() {
		for i, e := range v.entries {
			if m := tensors[i].Device; m != nil {
				devices = append(devices, onDevice{e, m})
			} else {
				f.addMemory(e, 0, tensors[i].Data[:e.Size], false)
			}
		}
		f.fail(v.store.moveDevices(f.ctx, false, devices))
	})
}

// stream writes the entries that order picks to w, back to back.
func (v *snapshot) stream(ctx context.Context, order []int, w io.Writer) error {
	f, write := v.store.newFlow(ctx, false), writeTo(w)
	return f.run(func() {
		for _, i := range order {
			f.addCopied(v.entries[i], 0, v.entries[i].Size, write)
		}
	})
}
