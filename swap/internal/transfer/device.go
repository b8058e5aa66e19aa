package transfer

import (
	"context"

	"golang.org/x/sync/errgroup"

	"github.com/nvmeaio/nvmeaio/internal/devcopy"
	"github.com/nvmeaio/nvmeaio/internal/timing"
)

// A flow stands still during each copy to or from a device, so a few take
// turns. Then the link stays busy while the others compute checksums.
const (
	deviceFlows       = 3
	deviceFlowScratch = 16 << 20
)

// runOnDevices moves tensors through scratch memory, where a read is verified
// before any of it goes to the device.
func (s *Scheduler) runOnDevices(ctx context.Context, write bool, jobs []Job) error {
	if len(jobs) == 0 {
		return nil
	}
	began := timing.Now()
	flows, ctx := errgroup.WithContext(ctx)
	var returned [deviceFlows]bool
	var spent [deviceFlows]Split
	for turn := range int64(deviceFlows) {
		flows.Go(func() error {
			f := s.newFlow(ctx, write, deviceFlowScratch)
			*f.watch = s.times.Stopwatch(ctx, deviceFlows)
			f.cores = 1 // the flows already share the checksums, and each further hand-over leaves the link idle
			err := f.run(func() { f.addDevices(jobs, turn) })
			returned[turn], spent[turn] = true, f.watch.Spent
			return err
		})
	}
	err := flows.Wait()
	var counted Split
	for _, part := range spent {
		counted.Add(part)
	}
	s.times.TopUp(counted, timing.Now()-began)
	for _, ok := range returned {
		if !ok && err == nil {
			return errAbandoned // the copy hook ended the goroutine
		}
	}
	return err
}

// addDevices queues the waves of jobs that fall to one turn.
func (f *flow) addDevices(jobs []Job, turn int64) {
	move := devcopy.ToDevice
	if f.write {
		move = devcopy.FromDevice
	}
	var passed int64
	for _, j := range jobs {
		part := j
		part.Copy = func(p []byte, off int64) error { return move(j.Device, p, off) }
		for part.Start = j.Start; part.Start < j.End && f.err == nil; part.Start = part.End {
			if part.End = min(part.Start+WaveSize, j.End); passed/WaveSize%deviceFlows == turn {
				f.add(part)
			}
			passed += part.End - part.Start
		}
	}
}
