package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/device"
	"github.com/nvmeaio/nvmeaio/device/ascend"
	"github.com/nvmeaio/nvmeaio/internal/size"
	"github.com/nvmeaio/nvmeaio/pinmem"
)

// An exchange is the state of one P2P. Rank i is device i.
type exchange struct {
	ctx     context.Context
	fail    context.CancelCauseFunc // stops every rank
	engine  *aio.Engine
	raw     []*os.File
	files   []*aio.File // one for each pair
	devices []*ascend.Device
	comms   []*ascend.Comm

	mu     sync.Mutex // P2P may stop waiting for run
	report P2PReport
}

func (x *exchange) update(f func(*P2PReport)) {
	x.mu.Lock()
	defer x.mu.Unlock()
	f(&x.report)
}

func (x *exchange) run(dir folder, opts P2POptions) (err error) {
	defer func() {
		if err != nil {
			x.fail(err) // bounds the wait for what follows
		}
		if x.engine != nil {
			err = errors.Join(err, x.engine.Close())
		}
		for _, f := range x.raw {
			err = errors.Join(err, f.Close(), dir.tidy())
		}
		for _, d := range x.devices {
			err = errors.Join(err, d.Close())
		}
	}()
	if err := x.open(dir); err != nil {
		return err
	}
	if err := x.connect(opts.Custom); err != nil {
		return err
	}
	if most := x.comms[0].MaxSize(); opts.Size > most {
		if !opts.Custom {
			return fmt.Errorf("--io_size is %s, and HCCL moves less than %s at once", size.Format(opts.Size), size.Format(most+1))
		}
		return fmt.Errorf("--io_size is %s, and the custom operators move less than HCCL_BUFFSIZE (%s) at once: lower the one or raise the other",
			size.Format(opts.Size), size.Format(most+1))
	}
	if err := x.sendFloats(); err != nil {
		return err
	}
	rounds := p2pRounds
	if opts.Custom {
		// The operators make only one transfer on each communicator.
		rounds = 1
		if err := x.connect(true); err != nil {
			return err
		}
	}
	return x.measure(cmp.Or(opts.Size, min(p2pSize, x.comms[0].MaxSize()/2+1)), rounds)
}

func (x *exchange) open(dir folder) (err error) {
	if x.engine, err = aio.New(aio.Config{}); err != nil {
		return err
	}
	for range x.report.Devices / 2 {
		raw, err := dir.create()
		if err != nil {
			return err
		}
		x.raw = append(x.raw, raw)
		file, err := x.engine.NewFile(raw)
		if err != nil {
			return err
		}
		x.files = append(x.files, file)
	}
	for i := range x.report.Devices {
		d, err := ascend.Open(i)
		if err != nil {
			return err
		}
		x.devices = append(x.devices, d)
	}
	return nil
}

// connect makes a communicator of all devices, in place of any earlier one.
func (x *exchange) connect(custom bool) (err error) {
	for _, c := range x.comms {
		err = errors.Join(err, c.Close())
	}
	if err == nil {
		x.comms, err = ascend.NewComms(x.ctx, x.devices, ascend.CommOptions{Custom: custom})
	}
	return err
}

// eachRank runs f for all ranks at once. The first failure stops the others, and is the one returned.
func (x *exchange) eachRank(f func(rank int) error) error {
	var wg sync.WaitGroup
	for rank := range x.devices {
		wg.Go(func() {
			if err := f(rank); err != nil {
				x.fail(err)
			}
		})
	}
	wg.Wait()
	return context.Cause(x.ctx)
}

// carry takes n bytes from each even rank through its file to the next rank.
// fill makes them and check sees what arrived. It returns each rank's time in HCCL.
func (x *exchange) carry(n int64, fill, check func(pair int, m device.Memory) error) ([]time.Duration, error) {
	memory := make([]*ascend.Memory, len(x.devices))
	elapsed := make([]time.Duration, len(x.devices))
	prepare := func(rank int) (err error) {
		if memory[rank], err = x.devices[rank].Alloc(n); err != nil {
			return err
		}
		m, file := memory[rank], x.files[rank/2]
		if rank%2 == 1 {
			return spoil(m)
		}
		if err := fill(rank/2, m); err != nil {
			return err
		}
		if err := x.engine.Do(x.ctx, aio.NewDeviceWrite(file, m, 0)); err != nil {
			return err
		}
		if err := spoil(m); err != nil {
			return err
		}
		return x.engine.Do(x.ctx, aio.NewDeviceRead(file, m, 0))
	}
	transfer := func(rank int) error {
		defer func(start time.Time) { elapsed[rank] = time.Since(start) }(time.Now())
		if rank%2 == 0 {
			return x.comms[rank].Send(x.ctx, memory[rank], rank+1)
		}
		return x.comms[rank].Recv(x.ctx, memory[rank], rank-1)
	}
	finish := func(rank int) (err error) {
		if rank%2 == 1 {
			if err = check(rank/2, memory[rank]); err != nil {
				err = fmt.Errorf("rank %d: %w", rank, err)
			}
		}
		return errors.Join(err, memory[rank].Free())
	}
	for _, step := range []func(int) error{prepare, transfer, finish} {
		if err := x.eachRank(step); err != nil {
			return nil, err
		}
	}
	return elapsed, nil
}

func (x *exchange) sendFloats() error {
	floats := func(pair int) []float32 { return slices.Repeat([]float32{float32(2 * pair)}, p2pFloats) }
	pairs := make([]P2PPair, len(x.files))
	_, err := x.carry(4*p2pFloats, func(pair int, m device.Memory) error {
		_, err := m.WriteAt(pinmem.Bytes(floats(pair)), 0)
		return err
	}, func(pair int, m device.Memory) error {
		pairs[pair] = P2PPair{Sender: 2 * pair, Receiver: 2*pair + 1, Output: make([]float32, p2pFloats)}
		_, err := m.ReadAt(pinmem.Bytes(pairs[pair].Output), 0)
		return err
	})
	if err != nil {
		return err
	}
	x.update(func(r *P2PReport) { r.Pairs = pairs })
	for i, p := range pairs {
		if !slices.Equal(pinmem.Bytes(p.Output), pinmem.Bytes(floats(i))) {
			return fmt.Errorf("rank %d: %w: %v arrived, but %v was sent", p.Receiver, ErrMismatch, p.Output, floats(i))
		}
	}
	return nil
}

func (x *exchange) measure(n int64, rounds int) error {
	totals := make([]sample, len(x.files))
	for range rounds {
		data := make([]pattern, len(x.files))
		elapsed, err := x.carry(n, func(pair int, m device.Memory) error {
			data[pair] = newPattern()
			return data[pair].fillDevice(m, 0)
		}, func(pair int, m device.Memory) error { return data[pair].verifyDevice(m, 0) })
		if err != nil {
			return err
		}
		for pair := range totals {
			totals[pair].bytes += n
			totals[pair].elapsed += max(elapsed[2*pair], elapsed[2*pair+1])
		}
	}
	x.update(func(r *P2PReport) {
		r.Size, r.Verified = n, true
		for pair, t := range totals {
			r.Pairs[pair].BytesPerSecond = t.bytesPerSecond()
		}
	})
	return nil
}
