package swap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"slices"
	"sync/atomic"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/device"
	"github.com/nvmeaio/nvmeaio/internal/pinned"
	"github.com/nvmeaio/nvmeaio/internal/safetensors"
	"github.com/nvmeaio/nvmeaio/internal/tensor"
	"github.com/nvmeaio/nvmeaio/swap/internal/catalog"
)

// Safetensors is a model in safetensors files, open for reading. The format
// has no checksums, so a load returns whatever bytes the files hold.
//
// It is safe for concurrent use, and keeps none of the caller's memory after a
// call has returned.
type Safetensors struct {
	path       string
	model      safetensors.Model
	files      []*aio.File // one for each shard
	engine     *aio.Engine
	ownsEngine bool
	closed     atomic.Bool
}

// OpenSafetensors reads and checks the headers of the model at path: a
// safetensors file, a shard index whose name ends in .json, or a model's
// folder. The engine must outlive the result. If it is nil, the result has an
// engine of its own.
//
// Of a folder it takes the model that transformers, diffusers or peft would, and
// refuses one that does not tell. For another variant than the default, name that
// variant's file or index. Warnings says what else the folder holds.
//
// A folder of pieces, as PyTorch's distributed checkpoints and package
// checkpoint write, is one model of whole tensors. The pieces of each must be
// runs of its bytes, such as rows, and cover it exactly once.
func OpenSafetensors(path string, engine *aio.Engine) (_ *Safetensors, err error) {
	model, err := safetensors.Open(context.Background(), path)
	if err != nil {
		return nil, modelError("open", path, err)
	}
	m := &Safetensors{path: path, model: *model, engine: engine, ownsEngine: engine == nil}
	if m.ownsEngine {
		if m.engine, err = aio.New(aio.Config{}); err != nil {
			return nil, newError("open", path, err)
		}
	}
	for _, shard := range m.model.Shards {
		f, err := m.engine.OpenFile(shard.Path, os.O_RDONLY, 0)
		if err == nil {
			m.files = append(m.files, f)
			err = shard.CheckUnchanged()
		}
		if err != nil {
			_ = m.Close() // nothing was written
			return nil, modelError("open", path, err)
		}
	}
	return m, nil
}

// modelError is newError that does not say the path twice.
func modelError(op, path string, err error) error {
	if e, ok := err.(*fs.PathError); ok && e.Path == path { //nolint:errorlint // a wrapped one keeps its place in the message
		err = e.Err
	}
	return newError(op, path, err)
}

func infoOf(e safetensors.Entry) Info {
	return Info{Name: e.Name, DType: DType(e.DType), Shape: slices.Clone(e.Shape)}
}

// Infos describes all the tensors, in the order in which they start in the files.
func (m *Safetensors) Infos() []Info {
	var infos []Info
	for _, shard := range m.model.Shards {
		infos = slices.Grow(infos, len(shard.Entries))
		for _, e := range shard.Entries {
			infos = append(infos, infoOf(e))
		}
	}
	return infos
}

// Stat describes one tensor. A missing name matches fs.ErrNotExist.
func (m *Safetensors) Stat(name string) (Info, error) {
	e, _, ok := m.model.Find(name)
	if !ok {
		return Info{}, newError("stat", m.path, tensor.Failed(name, catalog.ErrNoTensor))
	}
	return infoOf(e), nil
}

// Metadata returns a copy of the files' string pairs. Where shards disagree on
// a key, it has the value of the first.
func (m *Safetensors) Metadata() map[string]string { return maps.Clone(m.model.Metadata) }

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

// Close waits for running loads and closes the files. Later calls return nil.
func (m *Safetensors) Close() (err error) {
	if m.closed.Swap(true) {
		return nil
	}
	for _, f := range m.files {
		err = errors.Join(err, f.Close())
	}
	if m.ownsEngine {
		err = errors.Join(err, m.engine.Close())
	}
	return newError("close", m.path, err)
}
