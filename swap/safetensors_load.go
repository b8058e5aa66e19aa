package swap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/device"
	"github.com/nvmeaio/nvmeaio/internal/pinned"
	"github.com/nvmeaio/nvmeaio/internal/tensor"
	"github.com/nvmeaio/nvmeaio/swap/internal/catalog"
)

// A modelRead is the read of the bytes of a tensor that lie in one file.
type modelRead struct {
	name  string
	shard int
	off   int64 // in the file
	op    *aio.Op
}

// Load reads tensors, all at once. Each element names a tensor and gives its
// memory, as Data or Device. Load fills in the rest of its Info, and puts its
// bytes at the start of that memory.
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
	// In file order, small neighbours merge into one request.
	slices.SortFunc(loads, func(a, b modelRead) int { return cmp.Or(cmp.Compare(a.shard, b.shard), cmp.Compare(a.off, b.off)) })
	return m.run(ctx, loads...)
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
			l.op = aio.NewDeviceRead(m.files[p.Shard], device.Section(t.Device, p.Start, p.Size), p.Offset)
		} else {
			l.op = aio.NewRead(m.files[p.Shard], t.Data[p.Start:][:p.Size], p.Offset)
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
		loads = append(loads, modelRead{name: name, op: aio.NewRead(m.files[p.Shard], dst[p.Start-off:][:p.Size], p.Offset)})
	}
	return infoOf(e), m.run(ctx, loads...)
}

// run returns the failure of the first load that has one.
func (m *Safetensors) run(ctx context.Context, loads ...modelRead) error {
	if m.engine == nil {
		return newError("load", m.path, fs.ErrClosed)
	}
	ops := make([]*aio.Op, len(loads))
	for i, l := range loads {
		ops[i] = l.op
	}
	if err := m.engine.Submit(ctx, ops...); err != nil {
		return newError("load", m.path, err)
	}
	var first error
	for _, l := range slices.Backward(loads) { // from the back, to wake only once
		_, err := l.op.Wait()
		if errors.Is(err, io.EOF) {
			err = fmt.Errorf("the file was truncated after it was opened: %w", io.ErrUnexpectedEOF)
		}
		if err != nil {
			first = tensor.Failed(l.name, err)
		}
	}
	return newError("load", m.path, first)
}
