package sysio

import (
	"math"
	"os"
	"runtime/debug"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A Cache gives the bytes of a file that are in the page cache, and adds none to it.
// The nil Cache has no bytes. It is safe for concurrent use, but for Close.
//
// It is a mapping, because read starts readahead at any page that an earlier
// reader has marked for that, even after POSIX_FADV_RANDOM.
type Cache struct{ mem []byte }

// OpenCache returns the Cache of the first size bytes of fd, which may be closed
// afterwards. It returns nil where the file cannot be mapped, where the kernel
// hides what is cached, and under ulimit -v, which the mapping would use up.
func OpenCache(fd int, size int64) *Cache {
	var lim unix.Rlimit
	if size > math.MaxInt || unix.Getrlimit(unix.RLIMIT_AS, &lim) != nil || lim.Cur != unix.RLIM_INFINITY || !showsCache(fd) {
		return nil
	}
	// After mlockall, a mapping that starts out readable would read the whole file.
	mem, err := unix.Mmap(fd, 0, int(size), unix.PROT_NONE, unix.MAP_SHARED)
	if err != nil {
		return nil
	}
	c := &Cache{mem}
	if unix.Munlock(mem) != nil || unix.Madvise(mem, unix.MADV_RANDOM) != nil || unix.Mprotect(mem, unix.PROT_READ) != nil {
		c.Close()
		return nil
	}
	return c
}

// showsCache reports whether mincore tells the truth about fd. To a user who neither
// owns the file nor may write it, it claims that every page is cached, even beyond the end.
func showsCache(fd int) bool {
	const beyondAnyFile = 1 << 60
	page, err := unix.Mmap(fd, beyondAnyFile, 1, unix.PROT_NONE, unix.MAP_SHARED)
	if err != nil {
		return false
	}
	lies := resident(page)
	return unix.Munmap(page) == nil && !lies
}

// Has reports whether all the n bytes at off are cached now, and there are any.
func (c *Cache) Has(off, n int64) bool {
	if c == nil || off < 0 || n <= 0 || off > int64(len(c.mem))-n {
		return false
	}
	return resident(c.mem[off&^int64(os.Getpagesize()-1) : off+n])
}

// View calls use with the n bytes at off if they are cached, and reports whether
// it ran to its end. A fault ends it early, as when the file has been truncated.
// The rest of a truncated file's last page reads as zeros, so check its size afterwards.
//
// The bytes are valid only during the call, and only Go code may touch them.
func (c *Cache) View(off, n int64, use func([]byte)) bool {
	if !c.Has(off, n) {
		return false
	}
	// Pages that stay mapped count as the process's memory and cannot be evicted.
	// A fault also maps the pages around it, within one huge page.
	start, end := off&^(HugePage-1), min((off+n+HugePage-1)&^(HugePage-1), int64(len(c.mem)))
	defer func() { _ = unix.Madvise(c.mem[start:end], unix.MADV_DONTNEED) }() // else Close does it
	return !faults(func() { use(c.mem[off : off+n : off+n]) })
}

// maxReadahead is more than the kernel reads ahead, at any usual read_ahead_kb.
const maxReadahead = 32 << 20

// OpenRange opens the Cache's file fd again, for ordinary reads of the n bytes at off.
// They are faster than View, which has to map each page. It returns nil unless those
// bytes are cached, and also all bytes that readahead could reach from them.
func (c *Cache) OpenRange(fd int, off, n int64) *os.File {
	if c == nil {
		return nil
	}
	file, err := os.Open(PathOf(fd))
	if err != nil {
		return nil
	}
	AdviseRandom(file)
	// The check comes last, because FUSE and NFS may empty a file's cache when it is opened.
	if rest := max(int64(len(c.mem))-off-n, 0); !c.Has(off, n+min(rest, maxReadahead)) {
		_ = file.Close()
		return nil
	}
	return file
}

// Close ends the mapping.
func (c *Cache) Close() {
	if c != nil {
		_ = unix.Munmap(c.mem) // fails only for a bad address
		c.mem = nil
	}
}

// resident reports whether mincore finds all of mem, which starts a page, in memory.
func resident(mem []byte) bool {
	var states [1024]byte
	page := os.Getpagesize()
	for part := range slices.Chunk(mem, len(states)*page) {
		_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&part[0])), uintptr(len(part)), uintptr(unsafe.Pointer(&states)))
		if errno != 0 || slices.ContainsFunc(states[:(len(part)+page-1)/page], func(state byte) bool { return state&1 == 0 }) {
			return false
		}
	}
	return true
}

// faults reports whether run touched memory that is not there. Other panics pass.
func faults(run func()) (faulted bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		v := recover()
		if _, faulted = v.(interface{ Addr() uintptr }); v != nil && !faulted {
			panic(v)
		}
	}()
	run()
	return false
}
