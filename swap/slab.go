package swap

import (
	"fmt"
	"math"
	"runtime"
	"strings"
	"syscall"
	"unsafe"

	"github.com/nvmeaio/nvmeaio/internal/extent"
	"github.com/nvmeaio/nvmeaio/internal/pinned"
	"github.com/nvmeaio/nvmeaio/internal/size"
	"github.com/nvmeaio/nvmeaio/internal/sysio"
)

const (
	// maxSlab bounds an allocation that several tensors share. Smaller ones would
	// lose more of their huge pages at the edges.
	maxSlab = 32 << 20
	// directAlign is enough for direct I/O into memory on nearly all disks.
	directAlign = 4096
	// minPadded is the least size that is worth up to directAlign bytes of padding.
	minPadded = 64 << 10
	// heapPage is the unit of Go's large allocations.
	heapPage = 8192
)

// A spot is the memory that a tensor needs.
type spot struct {
	size  int64
	align int64 // of its elements
	off   int64 // of its bytes in their file
}

// place returns where the tensor starts in a slab that is used up to end. If its
// elements allow it, a large tensor gets the alignment that it has in the file, so
// that the disk can fill it without a copy. Small tensors get no such padding.
func (s spot) place(end int64) int64 {
	if s.off%s.align == 0 && (end == 0 || s.size >= minPadded) {
		return end + (s.off-end)&(directAlign-1)
	}
	return extent.RoundUp(end, s.align)
}

// allocate returns memory for each spot, with arbitrary contents. The capacity of
// each reaches to the end of its slab.
func allocate(spots []spot) [][]byte {
	memory := make([][]byte, 0, len(spots))
	for len(spots) > 0 {
		n, end := 1, spots[0].place(0)+spots[0].size
		for ; n < len(spots) && spots[n].place(end)+spots[n].size <= maxSlab; n++ {
			end = spots[n].place(end) + spots[n].size
		}
		slab := newSlab(int(end))
		end = 0
		for _, s := range spots[:n] {
			start := s.place(end)
			memory, end = append(memory, slab[start:start+s.size]), start+s.size
		}
		spots = spots[n:]
	}
	return memory
}

// newSlab returns n bytes of Go's heap, with arbitrary contents, aligned to directAlign.
func newSlab(n int) []byte {
	// Unlike make, a Builder does not clear memory that the heap has used before.
	// That would take one core as long as the read, and fault in small pages.
	var b strings.Builder
	b.Grow(extent.RoundUp(n+directAlign, heapPage))
	b.WriteByte(0) // an empty string need not point to the memory
	slab := unsafe.Slice(unsafe.StringData(b.String()), b.Cap())
	sysio.AdviseHugePages(slab)
	return slab[-pinned.Addr(slab)%directAlign:][:n]
}

// checkFits refuses spots that plainly cannot be allocated, which would end the process.
func checkFits(spots []spot) error {
	var need int64
	for _, s := range spots {
		need += s.size
	}
	if need <= maxSlab { // not worth the system calls
		return nil
	}
	if limit := min(sysio.MemoryLimit(), math.MaxInt/2); need > limit {
		return fmt.Errorf("the tensors take %s, and this process can have at most %s: %w", size.Format(need), size.Format(limit), syscall.ENOMEM)
	}
	// Go maps its heap in steps of 64 MiB, and never unmaps what it can use again.
	if mapped := need + need/16 + 128<<20; !sysio.CanMap(int(mapped)) {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		if mapped -= int64(stats.HeapIdle); mapped > 0 && !sysio.CanMap(int(mapped)) {
			return fmt.Errorf("the tensors take %s, more than ulimit or the kernel allows: %w", size.Format(need), syscall.ENOMEM)
		}
	}
	return nil
}
