package optim

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/nvmeaio/nvmeaio/device"
	"github.com/nvmeaio/nvmeaio/internal/devcopy"
	"github.com/nvmeaio/nvmeaio/internal/pinned"
	"github.com/nvmeaio/nvmeaio/swap"
)

// An operand is the caller's memory for the gradient or the new weights of a
// parameter. The zero operand is absent.
type operand struct {
	floats
	device device.Memory
	// staged says that it is copied through a worker's memory, because it is on
	// a device or not aligned.
	staged bool
}

// window returns the memory that stands for n elements from off on: the
// operand's own, or else staging.
func (t *operand) window(off int64, n int, staging []byte) floats {
	switch {
	case !t.present():
		return floats{}
	case t.staged:
		return floats{t.dtype, staging}.slice(0, n)
	}
	return t.slice(int(off), int(off)+n)
}

// read returns a window with the operand's numbers.
func (t *operand) read(off int64, n int, by *worker) (floats, error) {
	w, at := t.window(off, n, by.gradStaging), off*int64(width(t.dtype))
	if t.device != nil {
		return w, by.copyOn(t.device, devcopy.FromDevice, w.data, at)
	} else if t.staged {
		copy(w.data, t.data[at:])
	}
	return w, nil
}

// write gives the operand the numbers of its window at off.
func (t *operand) write(off int64, w floats, by *worker) error {
	at := off * int64(width(t.dtype))
	if t.device != nil {
		return by.copyOn(t.device, devcopy.ToDevice, w.data, at)
	} else if t.staged {
		copy(t.data[at:], w.data)
	}
	return nil
}

func operandOf(t *swap.Tensor, p *param) (operand, error) {
	if err := checkDType(t.DType); err != nil {
		return operand{}, err
	}
	if !slices.Equal(t.Shape, p.Shape) {
		return operand{}, fmt.Errorf("its shape is %v, but the parameter's is %v", t.Shape[:min(len(t.Shape), 65)], p.Shape)
	}
	size, want := int64(len(t.Data)), p.elements*int64(width(t.DType))
	if t.Device != nil {
		if t.Data != nil {
			return operand{}, errors.New("both Data and Device are set")
		}
		var err error
		if size, err = devcopy.Size(t.Device); err != nil {
			return operand{}, err
		}
	}
	if size != want {
		return operand{}, fmt.Errorf("shape %v of %s takes %d bytes, but the memory has %d", t.Shape, t.DType, want, size)
	}
	staged := t.Device != nil || pinned.Addr(t.Data)%uintptr(width(t.DType)) != 0
	return operand{floats{t.DType, t.Data}, t.Device, staged}, nil
}

// A job is what one call does with one parameter.
type job struct {
	*param
	grad, out operand
	hasSum    bool // the store has accumulated gradients
}

func (j *job) hasGradient() bool { return j.grad.present() || j.hasSum }

// arguments is the checked tensors of one call.
type arguments struct {
	jobs   []*job // in the order of the parameters, which is that of their state on disk
	staged bool   // whether any operand is
	leases pinned.Leases
}

// argumentsOf checks the tensors of a call. With all, there is a job for each
// parameter, and else for those that the tensors name. Unless it fails, the
// caller must release the leases.
func (o *Optimizer) argumentsOf(grads, out []swap.Tensor, all bool) (_ *arguments, err error) {
	a, byParam := new(arguments), make(map[*param]*job)
	defer func() {
		if err != nil {
			a.leases.Release()
		}
	}()
	jobOf := func(p *param) *job {
		if byParam[p] == nil {
			byParam[p] = &job{param: p}
			a.jobs = append(a.jobs, byParam[p])
		}
		return byParam[p]
	}
	if all {
		jobs := make([]job, len(o.params))
		for i, p := range o.params {
			jobs[i].param, a.jobs = p, append(a.jobs, &jobs[i])
		}
		jobOf = func(p *param) *job { return &jobs[p.index] }
	}
	add := func(list string, tensors []swap.Tensor, field func(*job) *operand) error {
		for i := range tensors {
			t := &tensors[i]
			p := o.byName[t.Name]
			if p == nil {
				return fmt.Errorf("%s names %.200q, %w", list, t.Name, errNotParam)
			}
			dst := field(jobOf(p))
			if dst.present() {
				return fmt.Errorf("%s names %.200q twice", list, t.Name)
			}
			if *dst, err = operandOf(t, p); err != nil {
				return fmt.Errorf("%.200q in %s: %w", t.Name, list, err)
			}
			a.leases.Add(t.Data)
			a.staged = a.staged || dst.staged
		}
		return nil
	}
	if err := add("grads", grads, func(j *job) *operand { return &j.grad }); err != nil {
		return nil, err
	}
	if err := add("out", out, func(j *job) *operand { return &j.out }); err != nil {
		return nil, err
	}
	slices.SortFunc(a.jobs, func(x, y *job) int { return cmp.Compare(x.index, y.index) })
	if len(out) > 0 {
		err = checkApart(a.jobs)
	}
	return a, err
}

// checkApart refuses host memory for new weights that is in other use. Only a
// parameter's own gradient may be the same memory, as each part is read before it is written.
func checkApart(jobs []*job) error {
	type span struct {
		start, end uintptr
		written    bool
		job        *job
	}
	spans := make([]span, 0, 2*len(jobs))
	for _, j := range jobs {
		grad, out := pinned.Addr(j.grad.data), pinned.Addr(j.out.data)
		if len(j.out.data) > 0 {
			spans = append(spans, span{out, out + uintptr(len(j.out.data)), true, j})
		}
		if len(j.grad.data) > 0 && (grad != out || len(j.grad.data) != len(j.out.data)) {
			spans = append(spans, span{grad, grad + uintptr(len(j.grad.data)), false, j})
		}
	}
	slices.SortFunc(spans, func(a, b span) int { return cmp.Compare(a.start, b.start) })
	var furthest span // of those so far; gradients may overlap each other
	for _, s := range spans {
		if s.start < furthest.end && (s.written || furthest.written) {
			return fmt.Errorf("the memory of %.200q overlaps that of %.200q, and one of them is in out: %w", s.job.Name, furthest.job.Name, fs.ErrInvalid)
		}
		if s.end > furthest.end {
			furthest = s
		}
	}
	return nil
}
