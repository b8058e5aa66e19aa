package swap

import (
	"context"
	"sync"

	"github.com/nvmeaio/nvmeaio/device"
	"github.com/nvmeaio/nvmeaio/internal/devcopy"
)

// A flow stands still during each copy to or from a device, so a few take
// turns. Then the link stays busy while the others compute checksums.
const (
	deviceFlows       = 3
	deviceFlowScratch = 16 << 20
)

// An onDevice is a tensor whose memory is a device's.
type onDevice struct {
	entry *entry
	mem   device.Memory
}

// moveDevices moves tensors through scratch memory, where a read is verified
// before any of it goes to the device.
func (s *Store) moveDevices(ctx context.Context, write bool, tensors []onDevice) error {
	if len(tensors) == 0 {
		return nil
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var first error
	var once sync.Once
	var flows sync.WaitGroup
	for turn := range int64(deviceFlows) {
		flows.Go(func() {
			err := errAbandoned // if the hook ends this goroutine
			defer func() {
				if err != nil {
					once.Do(func() { first = err })
					cancel()
				}
			}()
			f := s.newFlow(ctx, write)
			f.maxScratch = deviceFlowScratch
			err = f.run(func() { f.addDevices(tensors, turn) })
		})
	}
	flows.Wait()
	return first
}

// addDevices queues the waves of tensors that fall to one turn.
func (f *flow) addDevices(tensors []onDevice, turn int64) {
	move := devcopy.ToDevice
	if f.write {
		move = devcopy.FromDevice
	}
	var passed int64
	for _, t := range tensors {
		for off := int64(0); off < t.entry.Size && f.err == nil; off += waveSize {
			end := min(off+waveSize, t.entry.Size)
			if passed/waveSize%deviceFlows == turn {
				f.addCopied(t.entry, off, end, func(p []byte, off int64) error { return move(t.mem, p, off) })
			}
			passed += end - off
		}
	}
}
