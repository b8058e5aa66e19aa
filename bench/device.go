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
		return openRemoteWindow(ascend.Probe, ascend.Open, kind, int(index), n)
	case err == nil && kind == "cuda":
		return openRemoteWindow(cuda.Probe, cuda.Open, kind, int(index), n)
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

// A remoteWindow lies in the memory of a device.
type remoteWindow struct {
	name, library string
	device        accelerator
	memory        device.Memory
}

func openRemoteWindow[M device.Memory, D allocator[M]](probe func() (device.Runtime, error), open func(int) (D, error), kind string, index int, n int64) (window, error) {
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
	return remoteWindow{name: fmt.Sprintf("%s:%d", kind, index), library: runtime.Library, device: d, memory: m}, nil
}

func (w remoteWindow) size() int64  { return w.memory.Size() }
func (w remoteWindow) close() error { return w.device.Close() }

func (w remoteWindow) write(f *aio.File, data pattern, off, n int64) (*aio.Op, error) {
	m := device.Section(w.memory, 0, n)
	return aio.NewDeviceWrite(f, m, off), data.fillDevice(m, off)
}

func (w remoteWindow) read(f *aio.File, off, n int64) (*aio.Op, error) {
	m := device.Section(w.memory, 0, n)
	return aio.NewDeviceRead(f, m, off), spoil(m)
}

func (w remoteWindow) verify(data pattern, off, n int64) error {
	return data.verifyDevice(device.Section(w.memory, 0, n), off)
}

func (w remoteWindow) setup(dir folder, n int64, engine *aio.Engine, file *aio.File) Setup {
	s := newSetup(dir, n, engine, file, nil)
	s.Device, s.DeviceLibrary = w.name, w.library
	if err := w.device.RegisterErr(); err != nil {
		s.Notes = append(s.Notes, "the staging memory is not registered with the device: "+err.Error())
	}
	return s
}
