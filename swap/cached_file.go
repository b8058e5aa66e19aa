package swap

import (
	"os"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/internal/sysio"
)

// A cachedFile gives those bytes of a file that are in the page cache, and adds
// none to it. It never fails: what it does not give is for the engine to read,
// which then also finds the error. The zero cachedFile gives nothing.
//
// It is safe for concurrent use, but for close.
type cachedFile struct {
	file  *aio.File
	size  int64 // when it was opened
	cache *sysio.Cache
}

// openCached takes a file of the engine, which stays the caller's to close.
func openCached(engine *aio.Engine, file *aio.File) cachedFile {
	c := cachedFile{file: file}
	if size, err := file.Size(); err == nil && !engine.Config().RequireDirect {
		_ = file.Control(func(fd uintptr) error { // fails only for a closed file
			c.size, c.cache = size, sysio.OpenCache(int(fd), size)
			return nil
		})
	}
	return c
}

// mayHave is a quick guess at whether view would succeed for a range that ends at
// end. It asks for the last byte, because reading the header caches a file's start.
func (c cachedFile) mayHave(end int64) bool { return c.cache.Has(end-1, 1) }

// view calls use with the n bytes at off, if all are cached. It returns false if they are
// not, or if the file was truncated. The bytes are valid only during the call, and only for Go code.
func (c cachedFile) view(off, n int64, use func([]byte)) bool {
	if !c.cache.View(off, n, use) {
		return false
	}
	size, err := c.file.Size()
	return err == nil && size >= off+n
}

// openRange returns a file for reads of the n bytes at off, or nil if such reads could add to the cache.
func (c cachedFile) openRange(off, n int64) (file *os.File) {
	_ = c.file.Control(func(fd uintptr) error { // fails only for a closed file
		file = c.cache.OpenRange(int(fd), off, n)
		return nil
	})
	return file
}

func (c cachedFile) close() { c.cache.Close() }

// cachedBlock is the least that a cachedReader takes from the cache at a time.
const cachedBlock = 1 << 20

// A cachedReader is a cachedFile for one caller who reads forwards, in pieces of any size.
type cachedReader struct {
	cachedFile
	block  []byte // the bytes from start on
	start  int64
	skipTo int64 // after a miss, so that small reads do not each ask the kernel
}

// readAt fills p with the bytes at off, or reports false.
func (r *cachedReader) readAt(p []byte, off int64) (ok bool) {
	end := off + int64(len(p))
	switch {
	case off >= r.start && end <= r.start+int64(len(r.block)):
		copy(p, r.block[off-r.start:])
		return true
	case off < r.skipTo || end > r.size:
		return false
	case len(p) >= cachedBlock:
		ok = r.view(off, end-off, func(file []byte) { copy(p, file) })
	default:
		r.start = off
		if ok = r.view(off, min(cachedBlock, r.size-off), func(file []byte) { r.block = append(r.block[:0], file...) }); ok {
			copy(p, r.block)
		}
	}
	if !ok {
		r.block, r.skipTo = r.block[:0], end+cachedBlock
	}
	return ok
}
