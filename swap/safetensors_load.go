package swap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"slices"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/device"
	"github.com/nvmeaio/nvmeaio/internal/pinned"
	"github.com/nvmeaio/nvmeaio/internal/tensor"
	"github.com/nvmeaio/nvmeaio/swap/internal/catalog"
)

// A modelRead is the read of the bytes of a tensor that lie in one file.
type modelRead struct {
	name   string
	shard  int
	off    int64 // in the file
	data   []byte
	device device.Memory // in the place of data
}

// Load reads tensors, all at once. Each element names a tensor and gives its
// memory, as Data or Device. Load fills in the rest of its Info, and puts its
// bytes at the start of that memory.
//
// Data is copied from the page cache where that has it, unless the engine has
// RequireDirect. All else is read directly, so a load adds nothing to the cache.
//
// A missing name matches fs.ErrNotExist, memory that is too short
// io.ErrShortBuffer, and Data that overlaps fs.ErrInvalid. Then nothing is read.
func (m *Safetensors) Load(ctx context.Context, tensors []Tensor) error {
	defer leasesOf(tensors).Release()
	loads := make([]modelRead, 0, len(tensors))
	var refusal error
	for i := range tensors {
		var err error
		if loads, err = m.plan(loads, &tensors[i]); err != nil && refusal == nil {
			refusal = newError("load", m.path, tensor.Failed(tensors[i].Name, err))
		}
	}
	if refusal != nil {
		return refusal
	}
	if err := checkApart(tensors, func(i int) int64 { return tensors[i].Size() }); err != nil {
		return newError("load", m.path, err)
	}
	return m.load(ctx, func() error { return m.read(ctx, loads, m.submit) })
}

// plan appends the reads of t to loads.
func (m *Safetensors) plan(loads []modelRead, t *Tensor) ([]modelRead, error) {
	e, shard, ok := m.model.Find(t.Name)
	if !ok {
		return loads, catalog.ErrNoTensor
	}
	t.Info = infoOf(e)
	if err := t.checkRoom(e.Size); err != nil {
		return loads, err
	}
	for p := range m.model.Pieces(e, shard, 0, e.Size) {
		l := modelRead{name: e.Name, shard: p.Shard, off: p.Offset}
		if t.Device != nil {
			l.device = device.Section(t.Device, p.Start, p.Size)
		} else {
			l.data = t.Data[p.Start:][:p.Size]
		}
		loads = append(loads, l)
	}
	return loads, nil
}

// LoadRange fills dst with the bytes of a tensor from off on, which must lie inside it.
func (m *Safetensors) LoadRange(ctx context.Context, name string, dst []byte, off int64) (Info, error) {
	defer pinned.Acquire(dst).Release()
	e, shard, ok := m.model.Find(name)
	if !ok {
		return Info{}, newError("load", m.path, tensor.Failed(name, catalog.ErrNoTensor))
	}
	if err := checkRange(off, len(dst), e.Size); err != nil {
		return infoOf(e), newError("load", m.path, tensor.Failed(name, err))
	}
	var loads []modelRead
	for p := range m.model.Pieces(e, shard, off, int64(len(dst))) {
		loads = append(loads, modelRead{name: name, shard: p.Shard, off: p.Offset, data: dst[p.Start-off:][:p.Size]})
	}
	return infoOf(e), m.load(ctx, func() error { return m.read(ctx, loads, m.submit) })
}

// load calls do, and keeps Close waiting meanwhile.
func (m *Safetensors) load(ctx context.Context, do func() error) error {
	m.loading.RLock()
	defer m.loading.RUnlock()
	switch {
	case m.engine == nil || m.closed.Load():
		return newError("load", m.path, fs.ErrClosed)
	case ctx == nil:
		return newError("load", m.path, errNilContext)
	}
	return newError("load", m.path, do())
}

// read fills reads, and copies what is cached while the disk works on the rest.
func (m *Safetensors) read(ctx context.Context, reads []modelRead, submit func(context.Context, []modelRead) func() error) error {
	// In file order, small neighbours merge into one request.
	slices.SortFunc(reads, func(a, b modelRead) int {
		return cmp.Or(cmp.Compare(a.shard, b.shard), cmp.Compare(a.off, b.off), cmp.Compare(pinned.Addr(a.data), pinned.Addr(b.data)))
	})
	// A tensor may be asked for twice into the same memory, which two cores must not write at once.
	reads = slices.CompactFunc(reads, func(a, b modelRead) bool {
		return len(a.data) > 0 && len(a.data) == len(b.data) && pinned.Addr(a.data) == pinned.Addr(b.data)
	})
	cached, direct := m.splitCached(reads)
	wait := submit(ctx, direct)
	if left := m.copyCached(ctx, cached); len(left) > 0 {
		waitLeft := submit(ctx, left)
		return cmp.Or(wait(), waitLeft())
	}
	return wait()
}

// submit hands reads to the engine. Its result waits for all of them, and
// returns the failure of the first that has one.
func (m *Safetensors) submit(ctx context.Context, reads []modelRead) (wait func() error) {
	ops := make([]*aio.Op, 0, len(reads))
	for r := range joined(reads) {
		if r.device != nil {
			ops = append(ops, aio.NewDeviceRead(m.files[r.shard], r.device, r.off))
		} else {
			ops = append(ops, aio.NewRead(m.files[r.shard], r.data, r.off))
		}
	}
	if err := m.engine.Submit(ctx, ops...); err != nil {
		return func() error { return err }
	}
	return func() error {
		failed := -1
		for i, op := range slices.Backward(ops) { // from the back, to wake only once
			if _, err := op.Wait(); err != nil {
				failed = i
			}
		}
		if failed < 0 {
			return nil
		}
		return failedRead(reads, failed, ops[failed])
	}
}

// joined yields one read for each run of reads that are neighbours both in the file and
// in one slice, with that run. An op for each would read the block between two twice.
func joined(reads []modelRead) iter.Seq2[modelRead, []modelRead] {
	return func(yield func(modelRead, []modelRead) bool) {
		for rest := reads; len(rest) > 0; {
			r, n := rest[0], 1
			for ; n < len(rest) && r.leadsTo(&rest[n]); n++ {
				r.data = r.data[:len(r.data)+len(rest[n].data)]
			}
			if !yield(r, rest[:n]) {
				return
			}
			rest = rest[n:]
		}
	}
}

func (r *modelRead) leadsTo(next *modelRead) bool {
	spare := r.data[len(r.data):cap(r.data)]
	return r.device == nil && next.device == nil && next.shard == r.shard && next.off == r.off+int64(len(r.data)) &&
		len(next.data) <= len(spare) && pinned.Addr(next.data) == pinned.Addr(spare)
}

// failedRead returns the error of op, with the name of the tensor at which it failed.
// The op was made for the i-th result of joined(reads).
func failedRead(reads []modelRead, i int, op *aio.Op) error {
	for _, run := range joined(reads) {
		if i--; i < 0 {
			reads = run
			break
		}
	}
	n, err := op.Wait()
	for len(reads) > 1 && n >= len(reads[0].data) {
		reads, n = reads[1:], n-len(reads[0].data)
	}
	if errors.Is(err, io.EOF) {
		err = fmt.Errorf("the file was truncated after it was opened: %w", io.ErrUnexpectedEOF)
	}
	return tensor.Failed(reads[0].name, err)
}
