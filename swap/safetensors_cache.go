package swap

import (
	"context"
	"runtime"
	"sync"

	"golang.org/x/sync/errgroup"
)

const (
	// A load chooses between the page cache and the disk for each window of a file.
	cacheWindow = 4 << 20
	// maxCachedShards stays far below the kernel's limit on a process's mappings.
	maxCachedShards = 4096
	// maxLoaders bounds the goroutines that copy or fault in memory for one load.
	maxLoaders = 8
)

// A modelCache is the cached bytes of a model's shards. The first load opens it.
type modelCache struct {
	once   sync.Once
	shards []cachedFile
}

func (m *Safetensors) cached(shard int) cachedFile {
	c := &m.cache
	c.once.Do(func() {
		for _, f := range m.files[:min(len(m.files), maxCachedShards)] {
			c.shards = append(c.shards, openCached(m.engine, f))
		}
	})
	if shard >= len(c.shards) {
		return cachedFile{}
	}
	return c.shards[shard]
}

func (c *modelCache) close() {
	for _, f := range c.shards {
		f.close()
	}
}

// A window is reads into host memory that lie in one cacheWindow of one file.
type window struct {
	reads      []modelRead
	start, end int64 // of all of them, in the file
}

// splitCached divides reads, which are in file order, into windows that seem to
// be cached and reads for the engine.
func (m *Safetensors) splitCached(reads []modelRead) (cached []window, direct []modelRead) {
	direct = make([]modelRead, 0, len(reads))
	var w window
	endWindow := func() {
		if len(w.reads) > 0 && m.cached(w.reads[0].shard).mayHave(w.end) {
			cached, w.reads = append(cached, w), nil
		} else {
			direct, w.reads = append(direct, w.reads...), w.reads[:0]
		}
	}
	for _, r := range reads {
		if len(r.data) == 0 { // device memory, or nothing
			direct = append(direct, r)
		}
		for len(r.data) > 0 {
			if len(w.reads) == 0 || r.shard != w.reads[0].shard || r.off/cacheWindow != w.start/cacheWindow {
				endWindow()
				w.start, w.end = r.off, r.off
			}
			part := r
			part.data = r.data[:min(int64(len(r.data)), cacheWindow-r.off%cacheWindow)]
			r.data, r.off = r.data[len(part.data):], r.off+int64(len(part.data))
			w.reads, w.start, w.end = append(w.reads, part), min(w.start, part.off), max(w.end, r.off)
		}
	}
	endWindow()
	return cached, direct
}

// copyCached fills the reads of windows from the page cache, on several cores. It
// returns those that are left for the engine, as when ctx has ended.
func (m *Safetensors) copyCached(ctx context.Context, windows []window) (left []modelRead) {
	inParallel(len(windows), runtime.GOMAXPROCS(0), func(i int) {
		w := &windows[i]
		if ctx.Err() == nil && m.cached(w.reads[0].shard).view(w.start, w.end-w.start, w.copyFrom) {
			w.reads = nil
		}
	})
	for _, w := range windows {
		left = append(left, w.reads...)
	}
	return left
}

func (w *window) copyFrom(file []byte) {
	for _, r := range w.reads {
		copy(r.data, file[r.off-w.start:])
	}
}

// inParallel calls do for 0 to n-1 on so many cores, and starts the calls in that order.
func inParallel(n, cores int, do func(i int)) {
	if n == 1 {
		do(0)
		return
	}
	var group errgroup.Group
	group.SetLimit(min(max(cores, 1), maxLoaders))
	for i := range n {
		group.Go(func() error { do(i); return nil })
	}
	_ = group.Wait()
}
