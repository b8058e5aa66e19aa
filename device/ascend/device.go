package ascend

import (
	"errors"
	"fmt"

	"github.com/nvmeaio/nvmeaio/device"
	"github.com/nvmeaio/nvmeaio/device/internal/accel"
)

// Probe loads and initialises the runtime, and describes it. Library is set
// even if the initialisation fails. If no runtime is installed, the error
// matches fs.ErrNotExist, and in a build without cgo errors.ErrUnsupported.
func Probe() (device.Runtime, error) {
	r, err := load()
	if err != nil {
		err = fmt.Errorf("ascend: %w", err)
	}
	return r.Runtime.Runtime, err
}

// Count returns the number of NPUs that the process can see. It fails as [Probe] does.
func Count() (int, error) {
	r, err := Probe()
	return r.Devices, err
}

// A Device is one open NPU. It is safe for concurrent use. Until Close it holds
// five threads. Four of them copy, each with a stream, and further copies wait
// their turn.
type Device struct {
	core    accel.Device
	aborter aborter
	comms   commSet
}

// Open opens the NPU with the given index, from 0 to [Count] - 1.
func Open(index int) (*Device, error) {
	r, err := load()
	if err != nil {
		return nil, fmt.Errorf("ascend: %w", err)
	}
	d := &Device{aborter: r.aborter}
	if err := d.core.Open("ascend", r.Runtime, index); err != nil {
		return nil, err
	}
	return d, nil
}

// Index returns the index that d was opened by.
func (d *Device) Index() int { return d.core.Index }

// Alloc returns size bytes of the device's memory. They are not zeroed.
func (d *Device) Alloc(size int64) (*Memory, error) {
	m := new(Memory)
	if err := d.core.Alloc(&m.core, size); err != nil {
		return nil, err
	}
	return m, nil
}

// Wrap returns the size bytes at addr on this device, which another runtime or
// another Memory owns. The owner must keep them allocated while they are used.
// Copies do not wait for its kernels: see [Memory.WaitStream].
func (d *Device) Wrap(addr uintptr, size int64) (*Memory, error) {
	m := new(Memory)
	if err := d.core.Wrap(&m.core, addr, size); err != nil {
		return nil, err
	}
	return m, nil
}

// RegisterErr returns why host memory last could not be registered with the
// runtime, or nil. That costs speed and nothing else.
func (d *Device) RegisterErr() error { return d.core.RegisterErr() }

// Close closes the device's communicators, refuses new calls, waits for those
// under way, and frees all memory from Alloc. It undoes the aclrtSetDevice of
// Open with one aclrtResetDevice, which releases the NPU only if nobody else in
// this process has set it. It never finalises the runtime. Later calls wait for
// the first and return nil.
func (d *Device) Close() error { return errors.Join(d.comms.close(), d.core.Close()) }
