package ascend

import (
	"fmt"
	"math"
	"os"
	"strconv"
)

const defaultBufferMiB = 200

// A link is HCCL with one pair of operators, and their limits. The custom
// operators check none of these, and would overrun a buffer or reach the wrong rank.
type link struct {
	hccl
	maxSize int64
	onePeer bool
	peer    *int // the one, once it is known
}

func newLink(opts CommOptions) (link, error) {
	l := link{maxSize: math.MaxInt64, onePeer: opts.Custom}
	if opts.Custom {
		mib := int64(defaultBufferMiB)
		if s := os.Getenv("HCCL_BUFFSIZE"); s != "" {
			var err error
			if mib, err = strconv.ParseInt(s, 10, 32); err != nil || mib < 1 {
				return link{}, fmt.Errorf("HCCL_BUFFSIZE is %q, not a positive number of MiB", s)
			}
		}
		l.maxSize = mib<<20 - 1
	}
	var err error
	l.hccl, err = loadHCCL(opts.Custom)
	return l, err
}

// admit checks a transfer that is about to start.
func (l *link) admit(size int64, peer int) error {
	switch {
	case size > l.maxSize:
		return fmt.Errorf("the custom operators move less than HCCL_BUFFSIZE (%d MiB) at once: raise it, or send parts", (l.maxSize+1)>>20)
	case l.onePeer && l.peer != nil && *l.peer != peer:
		return fmt.Errorf("the custom operators keep to a communicator's first peer, rank %d: make another communicator", *l.peer)
	}
	l.peer = &peer
	return nil
}
