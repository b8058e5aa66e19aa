package swap

import (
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
	cache *sysio.Cache
}

// openCached takes a file of the engine, which stays the caller's to close.
func openCached(engine *aio.Engine, file *aio.File) cachedFile {
	c := cachedFile{file: file}
	if size, err := file.Size(); err == nil && !engine.Config().RequireDirect {
		_ = file.Control(func(fd uintptr) error { // fails only for a closed file
			c.cache = sysio.OpenCache(int(fd), size)
			return nil
		})
	}
	return c
}

// mayHave is a quick guess at whether view would succeed for a range that ends at
// end. It asks for the last byte, because reading the header caches a file's start.
func (c cachedFile) mayHave(end int64) bool { return c.cache.Has(end-1, 1) }

// view calls use with the n bytes at off if all are cached, and reports whether it
// saw all of them right. They are valid only during the call, and only for Go code.
func (c cachedFile) view(off, n int64, use func([]byte)) bool {
	if !c.cache.View(off, n, use) {
		return false
	}
	size, err := c.file.Size()
	return err == nil && size >= off+n
}

func (c cachedFile) close() { c.cache.Close() }
