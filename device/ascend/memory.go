package ascend

import (
	"context"

	"github.com/nvmeaio/nvmeaio/device"
	"github.com/nvmeaio/nvmeaio/device/internal/accel"
)

// Memory is a range of one NPU's memory, from [Device.Alloc] or [Device.Wrap].
// It is safe for concurrent use from any goroutine, and its copies always go
// through its own device. The garbage collector never frees it.
//
// Copies run on streams of their own, and do not wait for the caller's kernels.
// If one may still read or write the memory, call [Memory.WaitStream] or
// [Memory.WaitEvent] before a copy and before Free. A copy is complete when it
// returns, so later kernels need no wait.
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

// WaitStream waits until the work that is now on a caller's aclrtStream has run.
// The stream must be on m's NPU, stay alive until WaitStream returns, and not be
// in a graph capture. 0 is the default stream of the default context.
//
// For a stream of a context from aclrtCreateContext, it waits until the stream
// is empty, which includes later work. [Memory.WaitEvent] avoids that.
//
// It does not see work that a framework still holds in a queue on the host.
// torch_npu has such a queue, and empties it when a stream's npu_stream is read.
// So read that before each wait, and before WaitEvent too.
//
// It fails when ctx ends, or Free or the device's Close begins, and the work
// then goes on. If the runtime lacks the calls, the error matches errors.ErrUnsupported.
func (m *Memory) WaitStream(ctx context.Context, stream uintptr) error {
	return m.core.WaitStream(ctx, stream)
}

// WaitEvent is [Memory.WaitStream] for the work before the last record of a
// caller's aclrtEvent. The event must have been recorded, outside any graph
// capture, and must not be destroyed or recorded again until WaitEvent returns.
func (m *Memory) WaitEvent(ctx context.Context, event uintptr) error {
	return m.core.WaitEvent(ctx, event)
}

// Registrar implements [device.Registrable], through which the engine registers its staging memory.
func (m *Memory) Registrar() device.Registrar { return m.core.Registrar() }

// Free waits for the calls that use m, and frees it. Wrapped memory stays with its owner.
func (m *Memory) Free() error { return m.core.Free() }
