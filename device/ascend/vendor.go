package ascend

import (
	"time"
	"unsafe"

	"github.com/nvmeaio/nvmeaio/device/internal/accel"
)

// The types here are all that the rest of the package sees of cgo. Their
// methods are called on a thread that has a device's context.

// cann is AscendCL, loaded and initialised.
type cann struct {
	accel.Runtime
	waiter waiter // nil if this release cannot give up on a stream
}

// A waiter watches a stream without blocking in the runtime.
type waiter interface {
	idle(accel.Stream) (bool, error)
	abort(accel.Stream) error // destroys the stream and its work
	pause(time.Duration)
}

type commHandle unsafe.Pointer

// hccl is the collective library, with the plain or the custom operators.
type hccl interface {
	rootInfo() ([]byte, error)
	join(root []byte, rank, ranks int) (commHandle, error)
	queue(c commHandle, send bool, addr uintptr, n int64, peer int, s accel.Stream) error
	backgroundError(commHandle) error
	destroy(commHandle) error
}

const rootInfoSize = 4108
