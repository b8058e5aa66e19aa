// Package accel holds what the vendor packages share: the threads that own a
// device's context, the lifetime of its memory, and registered host memory.
// A vendor package adds only the calls into its runtime.
package accel

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"unsafe"

	"github.com/nvmeaio/nvmeaio/device"
)

// A Stream is a runtime's handle of a queue of work.
type Stream unsafe.Pointer

// A Driver makes the runtime's calls for one device. Each method is called on a
// locked thread. Retain, Open and Bind each prepare a new one: they give it a
// context, and put it in relaxed capture mode. If they fail, they hold nothing.
type Driver interface {
	// These four share one thread. It has the context that all users of the
	// device in this process share, in which a caller's streams usually are.
	Retain() error  // counts us as a user of the device
	Release() error // undoes that, after Close
	WatchStream(stream uintptr) (Watch, error)
	WatchEvent(event uintptr) (Watch, error)

	// The other methods run on threads that Open or Bind has prepared.
	Open() error  // gets the context for our own work and makes it current
	Bind() error  // makes it current on one more thread
	Close() error // gives it back

	Alloc(size int64) (addr uintptr, err error)
	Free(addr uintptr) error
	AllocHost(size int) ([]byte, error)
	FreeHost(p []byte) error
	Register(p []byte) error
	Unregister(p []byte) error

	NewStream() (Stream, error)
	Synchronize(Stream) error
	DestroyStream(Stream) error

	// Copy either does c at once, or queues it with t.Run.
	Copy(t *Thread, c Copy) error
}

// A Copy is one transfer between the host and the device.
type Copy struct {
	ToDevice   bool
	Addr       uintptr
	Host       []byte // not empty, and pinned for the garbage collector
	Registered bool   // Host lies in one piece that Driver.Register took
}

// A Runtime is a vendor's library, loaded and initialised.
type Runtime struct {
	device.Runtime
	Driver func(index int) Driver
}

// A CallError is the failure of one call into a vendor's library.
type CallError struct {
	Call   string
	Code   int
	Detail string // the library's own words, if it has any
}

func (e *CallError) Error() string {
	s := fmt.Sprintf("%s failed with code %d", e.Call, e.Code)
	if detail := strings.Join(strings.Fields(e.Detail), " "); detail != "" {
		s += ": " + detail
	}
	return s
}

// HasCode reports whether err is a CallError with one of the codes.
func HasCode(err error, codes ...int) bool {
	e, ok := errors.AsType[*CallError](err)
	return ok && slices.Contains(codes, e.Code)
}
