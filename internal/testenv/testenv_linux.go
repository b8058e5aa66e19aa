package testenv

import (
	"sync"

	"github.com/nvmeaio/nvmeaio/internal/uring"
)

var probeRing = sync.OnceValue(func() error {
	r, err := uring.Setup(1, 0)
	if err != nil {
		return err
	}
	return r.Close()
})
