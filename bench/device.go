package bench

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/device"
	"github.com/nvmeaio/nvmeaio/device/ascend"
	"github.com/nvmeaio/nvmeaio/device/cuda"
	"github.com/nvmeaio/nvmeaio/handle"
	"github.com/nvmeaio/nvmeaio/pinmem"
)

// allocWindow returns a window of n bytes, on the device named if there is one.
func allocWindow(name string, n int64) (window, error) {
	if name == "" {
		buffer, err := pinmem.Alloc(int(n))
		if err != nil {
			return nil, err
		}
		return hostWindow{buffer, buffer.Bytes()}, nil
	}
	kind, number, _ := strings.Cut(name, ":")
	index, err := strconv.ParseUint(number, 10, 31)
	switch {
	case err == nil && kind == "ascend":
		return openDeviceWindow(ascend.Probe, ascend.Open, kind, int(index), n)
	case err == nil && kind == "cuda":
		return openDeviceWindow(cuda.Probe, cuda.Open, kind, int(index), n)
	}
	return nil, fmt.Errorf("device %q is not of the form ascend:N or cuda:N", name)
}

// nameAccelerator names a device of the first vendor whose runtime works here.
func nameAccelerator(index int) (string, error) {
	_, cudaErr := cuda.Probe()
	if cudaErr == nil {
		return fmt.Sprint("cuda:", index), nil
	}
	_, ascendErr := ascend.Probe()
	if ascendErr == nil {
		return fmt.Sprint("ascend:", index), nil
	}
	return "", fmt.Errorf("no accelerator can be used:\n%w\n%w", cudaErr, ascendErr)
}

// An accelerator is an open device of either vendor.
type accelerator interface {
	RegisterErr() error
	Close() error
}

type allocator[M device.Memory] interface {
	accelerator
	Alloc(size int64) (M, error)
}

// A deviceWindow lies in the memory of a device.
type deviceWindow struct {
	name, library string
	device        accelerator
	memory        device.Memory
}

func openDeviceWindow[M device.Memory, D allocator[M]](probe func() (device.Runtime, error), open func(int) (D, error), kind string, index int, n int64) (window, error) {
	runtime, err := probe()
	if err != nil {
		return nil, err
	}
	d, err := open(index)
	if err != nil {
		return nil, err
	}
	m, err := d.Alloc(n)
	if err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return deviceWindow{name: fmt.Sprintf("%s:%d", kind, index), library: runtime.Library, device: d, memory: m}, nil
}

func (w deviceWindow) close() error { return w.device.Close() }

func (w deviceWindow) of(p piece) device.Memory { return device.Section(w.memory, p.at, p.n) }

func (w deviceWindow) fill(data pattern, p piece) error   { return data.fillDevice(w.of(p), p.off) }
func (w deviceWindow) wipe(p piece) error                 { return spoil(w.of(p)) }
func (w deviceWindow) verify(data pattern, p piece) error { return data.verifyDevice(w.of(p), p.off) }

func (w deviceWindow) op(f *aio.File, p piece) *aio.Op {
	if p.write {
		return aio.NewDeviceWrite(f, w.of(p), p.off)
	}
	return aio.NewDeviceRead(f, w.of(p), p.off)
}

func (w deviceWindow) transfer(h *handle.Handle, write bool, path string, n int64) error {
	move := h.PreadDevice
	if write {
		move = h.PwriteDevice
	}
	_, err := move(w.of(piece{n: n}), path, 0, handle.Options{})
	return err
}

func (w deviceWindow) describe(s *Setup) {
	s.Device, s.DeviceLibrary = w.name, w.library
	if err := w.device.RegisterErr(); err != nil {
		s.Notes = append(s.Notes, "the staging memory is not registered with the device: "+err.Error())
	}
}
