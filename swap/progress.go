package swap

import "io"

// Progress is told how many of a long call's bytes are done. It runs on the
// caller's goroutine and holds up the call. A nil Progress is not called.
type Progress func(done, total int64)

// A counter tells a Progress of the bytes that are added to it.
type counter struct {
	progress    Progress
	done, total int64
}

func (c *counter) add(n int64) {
	c.done += n
	if c.total = max(c.total, c.done); c.progress != nil {
		c.progress(c.done, c.total)
	}
}

// finish ends a count whose total was only an estimate.
func (c *counter) finish() {
	if c.done < c.total {
		c.total = c.done
		c.add(0)
	}
}

type countedWriter struct {
	w     io.Writer
	count *counter
	err   error
}

func (c *countedWriter) Write(p []byte) (n int, _ error) {
	n, c.err = c.w.Write(p)
	c.count.add(int64(n))
	return n, c.err
}
