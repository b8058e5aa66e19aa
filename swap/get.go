package swap

import (
	"context"
	"errors"
	"io"

	"github.com/nvmeaio/nvmeaio/internal/extent"
)

// Get reads a tensor into the start of dst and checks it against its checksums.
//
// If dst is too short, it returns the Info and io.ErrShortBuffer. A missing
// name matches fs.ErrNotExist, and damage ErrCorrupt. After an error, the
// tensor's part of dst holds nothing of use.
func (s *Store) Get(ctx context.Context, name string, dst []byte) (Info, error) {
	t := []Tensor{{Info: Info{Name: name}, Data: dst}}
	err := s.GetBatch(ctx, t)
	switch {
	case t[0].DType == "":
		return Info{}, err
	case errors.Is(err, io.ErrShortBuffer):
		return t[0].Info, io.ErrShortBuffer
	}
	return t[0].Info, err
}

// GetBatch is Get for several tensors as they are at one instant, and much
// faster than a call for each if they are small. Each element names a tensor
// and gives its memory, as Data or Device; GetBatch fills in the rest of its
// Info. Only verified bytes go to a device.
func (s *Store) GetBatch(ctx context.Context, tensors []Tensor) error {
	v, err := s.beginGet(ctx, tensors)
	if err == nil {
		defer v.release()
		err = v.read(ctx, tensors)
	}
	return s.wrap("get", err)
}

// GetAsync is GetBatch without the wait. It fills in the Infos before it
// returns, and reads the values of that moment, whatever is put later. The
// memory belongs to the store until the Pending has ended.
func (s *Store) GetAsync(ctx context.Context, tensors []Tensor) *Pending {
	p := &Pending{done: make(chan struct{})}
	v, err := s.beginGet(ctx, tensors)
	if err == nil {
		if err = s.takeAsyncSlot(ctx); err != nil {
			v.release()
		}
	}
	if err != nil {
		p.finish(s.wrap("get", err))
		return p
	}
	tensors = append([]Tensor(nil), tensors...)
	go func() {
		err := v.read(ctx, tensors)
		<-s.asyncSlots
		v.release()
		p.finish(s.wrap("get", err))
	}()
	return p
}

// GetRange fills dst with the bytes of a tensor from off on, which must lie
// inside it. It reads and checks only the 64 KiB chunks that they touch.
func (s *Store) GetRange(ctx context.Context, name string, dst []byte, off int64) (Info, error) {
	return s.getOne(ctx, name, func(f *flow, e *entry) {
		if err := checkRange(off, len(dst), e.Size); err != nil {
			f.fail(tensorError{name, err})
			return
		}
		f.addRange(e, off, dst)
	})
}

// GetTo writes a tensor of any size to w in bounded memory. Every byte that w
// gets has been checked, but after an error w has only the start of the tensor.
func (s *Store) GetTo(ctx context.Context, name string, w io.Writer) (Info, error) {
	if w == nil {
		return Info{}, s.wrap("get", tensorError{name, errors.New("nil Writer")})
	}
	return s.getOne(ctx, name, func(f *flow, e *entry) { f.addCopied(e, 0, e.Size, writeTo(w)) })
}

func (s *Store) getOne(ctx context.Context, name string, queue func(*flow, *entry)) (Info, error) {
	v, err := s.snapshot(ctx, []string{name})
	if err != nil {
		return Info{}, s.wrap("get", err)
	}
	defer v.release()
	f, e := s.newFlow(ctx, false), v.entries[0]
	return e.info(), s.wrap("get", f.run(func() { queue(f, e) }))
}

func writeTo(w io.Writer) func([]byte, int64) error {
	return func(p []byte, _ int64) error {
		n, err := w.Write(p)
		if err == nil && n < len(p) {
			err = io.ErrShortWrite
		}
		return err
	}
}

// addRange queues a read of any range of e. The chunks that it covers only in
// part go through scratch memory, as a checksum is over a whole chunk.
func (f *flow) addRange(e *entry, off int64, dst []byte) {
	if len(dst) == 0 {
		return
	}
	end := off + int64(len(dst))
	copyOut := func(p []byte, at int64) error {
		copy(dst[max(at-off, 0):], p[max(off-at, 0):])
		return nil
	}
	first, last := extent.RoundDown(off, chunkSize), min(extent.RoundUp(end, chunkSize), e.Size)
	lo, hi := extent.RoundUp(off, chunkSize), extent.RoundDown(end, chunkSize)
	if lo >= hi {
		f.addCopied(e, first, last, copyOut)
		return
	}
	f.addCopied(e, first, lo, copyOut)
	f.addMemory(e, lo, dst[lo-off:hi-off], false)
	if hi < end {
		f.addCopied(e, hi, last, copyOut)
	}
}

// beginGet pins the tensors, fills in their Infos and checks their memory.
func (s *Store) beginGet(ctx context.Context, tensors []Tensor) (*snapshot, error) {
	names := make([]string, len(tensors))
	for i, t := range tensors {
		names[i] = t.Name
	}
	v, err := s.snapshot(ctx, names)
	if err != nil {
		return nil, err
	}
	for i, e := range v.entries {
		tensors[i].Info = e.info()
		if memErr := tensors[i].checkRoom(e.Size); err == nil && memErr != nil {
			err = tensorError{e.Name, memErr}
		}
	}
	if err != nil {
		v.release()
		return nil, err
	}
	return v, nil
}
