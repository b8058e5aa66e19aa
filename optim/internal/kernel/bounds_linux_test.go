package kernel

import (
	"os"
	"runtime/debug"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nvmeaio/nvmeaio/pinmem"
)

// fence moves a slice to the start or the end of memory that has unreadable pages around it.
func fence[T float32 | uint16 | byte | uint32](t *testing.T, s *[]T, atEnd bool) {
	page := os.Getpagesize()
	memory, err := unix.Mmap(-1, 0, 4*page, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(memory) })
	if err := unix.Mprotect(memory[page:3*page], unix.PROT_READ|unix.PROT_WRITE); err != nil {
		t.Fatal(err)
	}
	room := pinmem.View[T](memory[page : 3*page])
	if atEnd {
		room = room[len(room)-len(*s):]
	}
	*s = room[:copy(room, *s)]
}

// Guard elements show stray writes, but only a fault shows a stray read.
func TestNoAccessOutsideTheSlices(t *testing.T) {
	eachISA(t, func(t *testing.T) {
		defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
		for _, n := range []int{16, 47, 48, BlockLen, 5 * BlockLen} {
			for _, atEnd := range []bool{false, true} {
				o, _ := newOperands(0, n)
				for _, s := range []*[]float32{&o.w, &o.m, &o.v, &o.grad} {
					fence(t, s, atEnd)
				}
				for _, s := range []*[]uint16{&o.bf16, &o.gradBF16, &o.out} {
					fence(t, s, atEnd)
				}
				fence(t, &o.mCodes, atEnd)
				fence(t, &o.vCodes, atEnd)
				fence(t, &o.scales, atEnd)
				fence(t, &o.pairs, atEnd)
				for _, k := range kernels {
					k.run(o)
				}
			}
		}
	})
}
