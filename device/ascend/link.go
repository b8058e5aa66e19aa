package ascend

import (
	"errors"
	"fmt"
	"os"
	"strconv"
)

const (
	maxCount         = 0x7FFFFFFFF // of elements in one call, and ours are bytes
	defaultBufferMiB = 200
)

// A link is HCCL with one pair of operators, and their limits. The custom
// operators check none of these, and would overrun a buffer or run on unset handles.
type link struct {
	hccl
	maxSize int64
	custom  bool
	used    bool
}

func newLink(opts CommOptions) (link, error) {
	l := link{maxSize: maxCount, custom: opts.Custom}
	if opts.Custom {
		mib := int64(defaultBufferMiB)
		if s := os.Getenv("HCCL_BUFFSIZE"); s != "" {
			var err error
			if mib, err = strconv.ParseInt(s, 10, 32); err != nil || mib < 1 {
				return link{}, fmt.Errorf("HCCL_BUFFSIZE is %q, not a positive number of MiB", s)
			}
		}
		l.maxSize = min(mib<<20-1, maxCount)
	}
	var err error
	l.hccl, err = loadHCCL(opts.Custom)
	return l, err
}

// admit checks a transfer that is about to start.
func (l *link) admit(size int64) error {
	switch {
	case size > maxCount:
		return errors.New("HCCL moves less than 32 GiB at once: send parts")
	case size > l.maxSize:
		return fmt.Errorf("the custom operators move less than HCCL_BUFFSIZE (%d MiB) at once: raise it, or send parts", (l.maxSize+1)>>20)
	case l.custom && l.used:
		return errors.New("the custom operators make only one transfer on each communicator: make another communicator")
	}
	l.used = true
	return nil
}
