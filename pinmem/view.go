package pinmem

import (
	"fmt"
	"unsafe"

	"github.com/nvmeaio/nvmeaio/internal/pinned"
)

// Element is a fixed-size number. Use uint16 for the 16-bit float formats.
type Element interface {
	~int8 | ~int16 | ~int32 | ~int64 | ~uint8 | ~uint16 | ~uint32 | ~uint64 |
		~float32 | ~float64 | ~complex64 | ~complex128
}

// View returns p as a slice of T, without a copy. It works on any memory, and
// the result is valid as long as p is. View panics if p's length is not a
// multiple of T's size or its address is not aligned for T.
func View[T Element](p []byte) []T {
	if len(p) == 0 {
		return nil
	}
	var zero T
	size := int(unsafe.Sizeof(zero))
	if len(p)%size != 0 {
		panic(fmt.Sprintf("pinmem: View[%T] of %d bytes: length is not a multiple of %d", zero, len(p), size))
	}
	if pinned.Addr(p)%unsafe.Alignof(zero) != 0 {
		panic(fmt.Sprintf("pinmem: View[%T]: address %#x is misaligned", zero, pinned.Addr(p)))
	}
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(p))), len(p)/size)
}

// Bytes is the reverse of View: it returns the memory of s, without a copy.
func Bytes[T Element](s []T) []byte {
	var zero T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*int(unsafe.Sizeof(zero)))
}
