package accel

import (
	"errors"
	"fmt"
	"io/fs"
	"sync"
)

// streams is the most copies that one device runs at once: two each way keep
// its copy engines busy.
const streams = 4

var errClosed error = ClosedError("the device is closed")

// A ClosedError is the use of something after its end.
type ClosedError string

func (e ClosedError) Error() string { return string(e) }

// Is matches fs.ErrClosed.
func (ClosedError) Is(target error) bool { return target == fs.ErrClosed }

// A Device is one open NPU or GPU. It is safe for concurrent use.
// Its zero value is a closed device.
type Device struct {
	Index int

	vendor  string
	driver  Driver
	shared  *Thread // retained the device, and waits for the caller's work
	first   *Thread // made the context, and gives it back
	idle    chan *Thread
	gate    gate
	closing sync.Once

	mu          sync.Mutex
	owned       map[*Memory]struct{}
	registered  map[*registration]struct{}
	registerErr error
}

// Open opens one of r's devices into d, which must be new. vendor starts its errors.
func (d *Device) Open(vendor string, r Runtime, index int) (err error) {
	d.vendor, d.Index = vendor, index
	if index < 0 || index >= r.Devices {
		return d.Fail("open", fmt.Errorf("no such device: %s sees %d", r.Library, r.Devices))
	}
	driver := r.Driver(index)
	if d.shared, err = startThread(driver, driver.Retain); err != nil {
		return d.Fail("open", err)
	}
	if d.first, err = startThread(driver, driver.Open); err != nil {
		return d.Fail("open", errors.Join(err, d.shared.Do(driver.Release), d.shared.Stop()))
	}
	d.driver = driver
	d.owned, d.registered = map[*Memory]struct{}{}, map[*registration]struct{}{}
	d.idle = make(chan *Thread, streams)
	d.idle <- d.first
	for len(d.idle) < streams {
		t, err := startThread(driver, driver.Bind)
		if err != nil {
			return errors.Join(d.Fail("open", err), d.Close())
		}
		d.idle <- t
	}
	return nil
}

// Fail puts the device's name and what was tried in front of err, unless that is nil.
func (d *Device) Fail(what string, err error) error {
	switch {
	case err == nil:
		return nil
	case d.vendor == "":
		return fmt.Errorf("%s: %w", what, err)
	}
	return fmt.Errorf("%s:%d: %s: %w", d.vendor, d.Index, what, err)
}

// enter keeps the device open until d.gate.leave.
func (d *Device) enter() bool { return d.driver != nil && d.gate.enter() }

// Err returns why d takes no more calls, or nil.
func (d *Device) Err() error {
	if !d.enter() {
		return errClosed
	}
	d.gate.leave()
	return nil
}

// do runs f on one of the device's threads. The caller keeps the device open.
func (d *Device) do(f func(*Thread) error) error {
	t := <-d.idle
	defer func() { d.idle <- t }()
	return t.Do(func() error { return f(t) })
}

// NewThread starts one more thread with the device's context, for calls that
// may block for long. Close waits until stop has been called.
func (d *Device) NewThread() (t *Thread, stop func() error, err error) {
	if !d.enter() {
		return nil, nil, errClosed
	}
	if t, err = startThread(d.driver, d.driver.Bind); err != nil {
		d.gate.leave()
		return nil, nil, err
	}
	return t, func() error {
		defer d.gate.leave()
		return t.Stop()
	}, nil
}

// Do runs f on a thread that has the device's context.
func (d *Device) Do(f func() error) error {
	if !d.enter() {
		return errClosed
	}
	defer d.gate.leave()
	return d.do(func(*Thread) error { return f() })
}

// Close waits for all calls and releases everything. Later calls wait for the first and return nil.
func (d *Device) Close() (err error) {
	d.closing.Do(func() {
		if d.driver != nil {
			d.gate.close()
			err = d.Fail("close", d.release())
		}
	})
	return err
}

// release needs no lock to read the maps: whoever changes them is inside the gate.
func (d *Device) release() error {
	var errs []error
	for len(d.idle) > 0 {
		if t := <-d.idle; t != d.first {
			errs = append(errs, t.Stop())
		}
	}
	errs = append(errs, d.first.Do(func() error {
		errs := []error{d.first.destroyStream()}
		for r := range d.registered {
			errs = append(errs, d.unregister(r))
		}
		for m := range d.owned {
			errs = append(errs, d.driver.Free(m.addr))
		}
		return errors.Join(append(errs, d.driver.Close())...)
	}))
	return errors.Join(append(errs, d.first.Stop(), d.shared.Do(d.driver.Release), d.shared.Stop())...)
}
