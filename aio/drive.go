package aio

import (
	"errors"
	"sync"
	"syscall"

	"github.com/nvmeaio/nvmeaio/internal/logs"
	"github.com/nvmeaio/nvmeaio/internal/sysio"
)

// An engine has at most this many drives, and fewer if their lanes would
// number more than maxLanes. Further devices share them.
const (
	maxDrives = 32
	maxLanes  = 2 * maxParallelism
)

// A drive is the queue and the lanes for the files of one device. Drives share
// no ring, thread or queue depth, so a slow one holds up no other.
type drive struct {
	engine  *Engine
	index   int            // among the engine's drives
	running sync.WaitGroup // the lanes

	// Guarded by the engine's driveMu.
	device    sysio.FileID
	assigned  bool
	files     int       // that are open
	gathering gathering // constant while it has files

	// Guarded by the engine's mutex.
	queue          queue
	lanes          []*lane
	load           load
	slots          int  // of staging memory
	stopping       bool // lanes are to exit
	preallocations list[preallocation]
	allocators     int
}

// driveFor returns the drive for a file that is being opened, and has to leave it.
func (e *Engine) driveFor(info sysio.FileInfo) *drive {
	device := info.ID
	if info.Regular { // any other file is a device of its own
		device.Inode = 0
	}
	e.driveMu.Lock()
	defer e.driveMu.Unlock()
	d := e.findDrive(device)
	d.files++
	return d
}

func (d *drive) leave() {
	d.engine.driveMu.Lock()
	defer d.engine.driveMu.Unlock()
	d.files--
}

func (e *Engine) findDrive(device sysio.FileID) *drive {
	for _, d := range e.drives {
		if !d.assigned {
			d.assign(device)
		}
		if d.device == device {
			return d
		}
	}
	if len(e.drives) < e.driveLimit {
		d, err := e.addDrive()
		if err == nil {
			d.assign(device)
			return d
		}
		e.log.Warn("aio: sharing the queues of another device", logs.Reason(err))
		// Sharing costs only speed, and any other failure is slow and likely to repeat.
		if !errors.Is(err, syscall.EMFILE) {
			e.driveLimit = len(e.drives)
		}
	}
	for _, d := range e.drives {
		if d.files == 0 {
			d.assign(device)
			return d
		}
	}
	return e.drives[(device.Device+device.Inode)%uint64(len(e.drives))]
}

func (d *drive) assign(device sysio.FileID) {
	d.device, d.assigned = device, true
	if d.engine.splitSizes != nil { // only the default block size adapts
		d.gathering = gatheringFor(device.Device)
	}
}

// addDrive starts all lanes of a drive or none. Each driver is made on its
// lane's goroutine.
func (e *Engine) addDrive() (*drive, error) {
	d := &drive{engine: e, index: len(e.drives)}
	for range e.config.Parallelism {
		l := &lane{engine: e, drive: d, alarm: make(chan struct{}, 1)}
		made := make(chan error)
		d.running.Go(func() {
			driver, err := e.newDriver(l)
			l.driver = driver
			made <- err
			if err == nil {
				l.run()
				driver.close()
			}
		})
		if err := <-made; err != nil {
			d.stop()
			return nil, err
		}
		e.mu.Lock()
		d.lanes = append(d.lanes, l)
		e.mu.Unlock()
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.drives = append(e.drives, d)
	return d, nil
}

// stop ends the lanes of a drive that has no work.
func (d *drive) stop() {
	d.engine.mu.Lock()
	d.stopping = true
	for _, l := range d.lanes {
		l.wake()
	}
	d.lanes = nil
	d.engine.mu.Unlock()
	d.running.Wait()
}

// wakeLane wakes one lane that has work to take, which wakes the next if it
// leaves some over.
func (d *drive) wakeLane() {
	var idlest *lane
	var urgent bool
	for _, l := range d.lanes {
		if !l.asleep && !l.patient || idlest != nil && l.load.requests >= idlest.load.requests {
			continue
		}
		if fl := l.nextFlow(); fl != nil {
			// More of a class that is in flight can wait for the lane to look up.
			if first := l.patient && l.requests[fl.class].front() == nil; first || l.asleep {
				idlest, urgent = l, first
			}
		}
	}
	if idlest == nil {
		return
	}
	if idlest.wake(); urgent {
		idlest.patient = false
		idlest.driver.interrupt()
	}
}
