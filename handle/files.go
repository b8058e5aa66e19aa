package handle

import (
	"errors"
	"sync"
	"syscall"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/internal/logs"
	"github.com/nvmeaio/nvmeaio/internal/sysio"
)

// maxOpenFiles is how many ops may hold a file at once. An unaligned write
// takes two descriptors, so a quarter of the limit leaves half to the program.
// The ceiling is far more than keeps a drive busy, and bounds the ops' memory.
func maxOpenFiles() int {
	const ceiling = 4096
	return int(min(max(sysio.DescriptorLimit()/4, 1), ceiling))
}

// openFiles is shared by all handles, as the descriptor limit is.
var openFiles = newFileBudget()

// A fileBudget makes a call wait for an op to end rather than run the process
// out of descriptors.
type fileBudget struct {
	mu      sync.Mutex
	changed sync.Cond
	held    int
	closes  uint64
}

func newFileBudget() *fileBudget {
	b := new(fileBudget)
	b.changed.L = &b.mu
	return b
}

// open calls start once fewer than limit files are open. If start succeeds, it
// has opened one file, which must go back through b.close.
func (b *fileBudget) open(limit int, log *logs.Logger, start func() error) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	for {
		for b.held >= limit {
			b.changed.Wait()
		}
		closes := b.closes
		b.held++
		b.mu.Unlock()
		err := start()
		b.mu.Lock()
		if err == nil {
			return nil
		}
		b.held--
		b.changed.Broadcast()

		// The program may use more than its half. Each retry follows the end of
		// another op, and the error stands once there is no op left to wait for.
		if !errors.Is(err, syscall.EMFILE) || (b.held == 0 && b.closes == closes) {
			return err
		}
		b.mu.Unlock()
		log.Warn("handle: opening a file again once another op has ended", logs.Reason(err))
		b.mu.Lock()
		for b.held > 0 && b.closes == closes {
			b.changed.Wait()
		}
	}
}

func (b *fileBudget) close(f *aio.File) error {
	err := f.Close()
	b.mu.Lock()
	defer b.mu.Unlock()
	b.held--
	b.closes++
	b.changed.Broadcast()
	return err
}
