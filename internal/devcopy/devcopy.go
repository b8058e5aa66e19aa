// Package devcopy calls the copy hook for the packages above it. The hook is
// the user's code, so its panics and short counts become errors here.
package devcopy

import (
	"errors"
	"fmt"
	"io"
	"reflect"

	"github.com/nvmeaio/nvmeaio/device"
	"github.com/nvmeaio/nvmeaio/internal/pinned"
)

// Size returns the size of m, or why m cannot be used.
func Size(m device.Memory) (n int64, err error) {
	if m == nil {
		return 0, errors.New("nil device memory")
	}
	defer catch(&err)
	if n = m.Size(); n < 0 {
		_, cause := m.ReadAt(nil, 0) // a bad section explains itself
		return 0, errors.Join(fmt.Errorf("device memory has size %d", n), cause)
	}
	return n, nil
}

// ToDevice copies all of p to m at off.
func ToDevice(m device.Memory, p []byte, off int64) (err error) {
	defer catch(&err)
	defer register(m, p).Release()
	n, err := m.WriteAt(p, off)
	if err == nil && n != len(p) {
		err = io.ErrShortWrite
	} else if errors.Is(err, io.EOF) { // which would pass for the file's end
		err = fmt.Errorf("%w: %s", io.ErrShortWrite, err.Error())
	}
	return describe("to", err)
}

// FromDevice fills p from m at off.
func FromDevice(m device.Memory, p []byte, off int64) (err error) {
	defer catch(&err)
	defer register(m, p).Release()
	n, err := m.ReadAt(p, off)
	if err == nil || errors.Is(err, io.EOF) {
		if err = nil; n != len(p) {
			err = io.ErrUnexpectedEOF // not io.EOF, which would pass for the file's end
		}
	}
	return describe("from", err)
}

// A Reader is FromDevice as an io.ReaderAt, for ranges inside Memory.
type Reader struct{ Memory device.Memory }

// ReadAt fills all of p or fails.
func (r Reader) ReadAt(p []byte, off int64) (int, error) {
	if err := FromDevice(r.Memory, p, off); err != nil {
		return 0, err
	}
	return len(p), nil
}

func describe(direction string, err error) error {
	if err != nil {
		return fmt.Errorf("copy %s device: %w", direction, err)
	}
	return nil
}

// register offers the mapping around p to m's runtime, once.
func register(m device.Memory, p []byte) *pinned.Lease {
	rm, ok := m.(device.Registrable)
	if !ok {
		return nil
	}
	r := rm.Registrar()
	if r == nil || !reflect.ValueOf(r).Comparable() {
		return nil
	}
	lease := pinned.Acquire(p)
	if lease != nil {
		lease.Region.Attach(r, func() (unregister func()) {
			var err error // only costs speed, and the Registrar knows of it
			defer catch(&err)
			undo, err := r.Register(lease.Region.Mem)
			if err != nil || undo == nil {
				return nil
			}
			return func() {
				defer catch(&err) // the other devices must still be told
				undo()
			}
		})
	}
	return lease
}

func catch(err *error) {
	if v := recover(); v != nil {
		*err = fmt.Errorf("device memory panicked: %v", v)
	}
}
