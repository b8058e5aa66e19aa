package swap

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/nvmeaio/nvmeaio/device"
	"github.com/nvmeaio/nvmeaio/internal/extent"
	"github.com/nvmeaio/nvmeaio/internal/tensor"
)

// A source is a tensor to put, with where its bytes come from.
type source struct {
	info   Info // the store keeps its Shape
	device device.Memory
	data   []byte
	padded bool // the memory after data, to the end of its block, may be used
	zeros  bool
	fill   func(p []byte, off int64) error // if set, supplies the bytes, in order
}

// Put stores tensors, replacing those of the same names. It stores all of them
// at one instant, or none and leaves the old values. Shape, dtype and length
// must agree, and the memory must not change until Put returns.
//
// One call for many small tensors is much faster than a call for each.
func (s *Store) Put(ctx context.Context, tensors ...Tensor) error {
	sources, err := sourcesOf(tensors)
	if err != nil {
		return s.wrap("put", err)
	}
	return s.put(ctx, sources, nil)
}

// PutAsync is Put without the wait. The memory must not change until the
// Pending has ended. Later calls that use one of the names come after it.
func (s *Store) PutAsync(ctx context.Context, tensors ...Tensor) *Pending {
	sources, err := sourcesOf(tensors)
	return s.putAsync(ctx, sources, err)
}

// PutFrom stores a tensor of any size in bounded memory. It reads exactly
// info.Size() bytes from r.
func (s *Store) PutFrom(ctx context.Context, info Info, r io.Reader) error {
	if r == nil {
		return s.wrap("put", tensorError{info.Name, errors.New("nil Reader")})
	}
	return s.put(ctx, []source{{info: info.clone(), fill: func(p []byte, off int64) error {
		n, err := io.ReadFull(r, p)
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			err = fmt.Errorf("got %d of %d bytes: %w", off+int64(n), info.Size(), io.ErrUnexpectedEOF)
		}
		return err
	}}}, nil)
}

// PutZeros stores tensors of all zeros, as Put does. Their data takes no
// memory, and no disk space or writes until a sweep changes it.
func (s *Store) PutZeros(ctx context.Context, infos ...Info) error {
	sources := make([]source, len(infos))
	for i, info := range infos {
		sources[i] = source{info: info.clone(), zeros: true}
	}
	return s.put(ctx, sources, nil)
}

func sourcesOf(tensors []Tensor) ([]source, error) {
	sources := make([]source, len(tensors))
	for i, t := range tensors {
		if _, err := t.checkFilled(); err != nil {
			return nil, tensorError{t.Name, err}
		}
		sources[i] = source{info: t.clone(), data: t.Data, device: t.Device}
	}
	return sources, nil
}

// put stores sources and merges metadata into the store's, all or nothing.
func (s *Store) put(ctx context.Context, sources []source, metadata map[string]string) error {
	u, err := s.beginPut(sources, metadata, nil)
	if err == nil {
		defer s.end()
		err = u.run(ctx)
	}
	return s.wrap("put", err)
}

// An update is a put under way.
type update struct {
	store    *Store
	sources  []source
	entries  []*entry
	metadata map[string]string
	after    []*Pending // earlier puts of the same names
}

// beginPut checks a put and takes its place in line. Unless it fails, s.end must follow.
func (s *Store) beginPut(sources []source, metadata map[string]string, async *Pending) (*update, error) {
	u := &update{store: s, sources: sources, metadata: metadata, entries: make([]*entry, len(sources))}
	sizes, seen, total := make([]int64, len(sources)), make(map[string]bool, len(sources)), int64(0)
	for i, src := range sources {
		var err error
		if sizes[i], err = src.info.check(); err == nil && seen[src.info.Name] {
			err = errRepeated
		}
		if err != nil {
			return nil, tensorError{src.info.Name, err}
		}
		seen[src.info.Name] = true
		// Checked before the chunk lists, which grow with it, are allocated.
		if total += sizes[i]; total > maxPutSize {
			return nil, fmt.Errorf("the tensors of one call can hold %d TiB at most", maxPutSize>>40)
		}
	}
	for i, src := range sources {
		u.entries[i] = newEntry(src.info, sizes[i])
	}
	return u, s.begin(func() error {
		if err := s.writable(); err != nil {
			return err
		}
		for _, e := range u.entries {
			if p := s.latestPut[e.Name]; p != nil && (len(u.after) == 0 || u.after[len(u.after)-1] != p) {
				u.after = append(u.after, p)
			}
			if async != nil {
				s.latestPut[e.Name] = async
			}
		}
		if async != nil {
			s.puts[async] = struct{}{}
		}
		return nil
	})
}

const maxPutSize = 2 * tensor.MaxSize

func (u *update) run(ctx context.Context) error {
	s := u.store
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		for _, e := range u.entries {
			s.unref(e)
		}
	}()
	if err := u.place(); err != nil {
		return err
	}
	var devices []onDevice
	f := s.newFlow(ctx, true)
	err := f.run(func() {
		for i, src := range u.sources {
			switch e := u.entries[i]; {
			case src.device != nil:
				devices = append(devices, onDevice{e, src.device})
			case src.fill != nil:
				f.addCopied(e, 0, e.Size, src.fill)
			case !src.zeros:
				f.addMemory(e, 0, src.data, src.padded)
			}
		}
		f.fail(s.moveDevices(f.ctx, true, devices))
	})
	if err == nil {
		err = awaitAll(ctx, u.after)
	}
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.install(u.entries, u.metadata)
}

// place takes all the space that the put needs, so that a lack of it shows
// before anything is written.
func (u *update) place() error {
	s := u.store
	s.mu.Lock()
	defer s.mu.Unlock()
	var total int64
	for i, e := range u.entries {
		if e.refs = 1; !u.sources[i].zeros {
			total += extent.RoundUp(e.Size, s.space.unit)
		}
	}
	if err := s.makeRoom(u.entries, u.metadata); err != nil {
		return err
	}
	if err := s.space.ensure(total); err != nil {
		return err
	}
	for i, e := range u.entries {
		if !u.sources[i].zeros {
			if err := s.space.place(e.Chunks, e.Size); err != nil {
				return tensorError{e.Name, err}
			}
		}
	}
	return nil
}

// The methods below need the store's mutex.

// makeRoom checks that entries and metadata can be installed now, and reserves
// the room that the index then needs.
func (s *Store) makeRoom(entries []*entry, metadata map[string]string) error {
	if err := s.intact(); err != nil {
		return err
	}
	growth, err := s.metadataGrowth(metadata)
	if err != nil {
		return err
	}
	for _, e := range entries {
		if err := s.replaceable(e.Name); err != nil {
			return err
		}
		growth += e.indexSize() - s.tensors[e.Name].indexSize()
	}
	if growth <= 0 {
		return nil
	}
	return s.reserveIndex(s.sizes.index + growth)
}

func (s *Store) install(entries []*entry, metadata map[string]string) error {
	if err := s.makeRoom(entries, metadata); err != nil {
		return err
	}
	for _, e := range entries {
		s.set(e.Name, e)
	}
	s.setMetadata(metadata)
	return nil
}

func (s *Store) replaceable(name string) error {
	if e := s.tensors[name]; e != nil && errors.Is(e.unusable, errSweeping) {
		return tensorError{name, errSweeping}
	}
	return nil
}
