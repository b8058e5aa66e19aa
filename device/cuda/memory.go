package cuda

import (
	"github.com/nvmeaio/nvmeaio/device"
	"github.com/nvmeaio/nvmeaio/device/internal/accel"
)

// Memory is a range of one GPU's memory, from [Device.Alloc] or [Device.Wrap].
// It is safe for concurrent use from any goroutine, and its copies always go
// through its own device. The garbage collector never frees it.
//
// After Free, or the device's Close, its methods fail with an error that
// matches fs.ErrClosed.
type Memory struct{ core accel.Memory }

var _ device.Registrable = (*Memory)(nil)

// Size returns the length in bytes.
func (m *Memory) Size() int64 { return m.core.Size() }

// Addr returns the address on the device, to pass to a kernel or another runtime.
func (m *Memory) Addr() uintptr { return m.core.Addr() }

// ReadAt copies from the device to p, which may be any memory and is not kept.
// It implements io.ReaderAt.
func (m *Memory) ReadAt(p []byte, off int64) (int, error) { return m.core.ReadAt(p, off) }

// WriteAt copies p, which may be any memory and is not kept, to the device.
// It implements io.WriterAt, and writes nothing if p does not fit.
func (m *Memory) WriteAt(p []byte, off int64) (int, error) { return m.core.WriteAt(p, off) }

// Registrar implements [device.Registrable], through which the engine registers its staging memory.
func (m *Memory) Registrar() device.Registrar { return m.core.Registrar() }

// Free waits for the calls that use m, and frees it. Wrapped memory stays with its owner.
func (m *Memory) Free() error { return m.core.Free() }
