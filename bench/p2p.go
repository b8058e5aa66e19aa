package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nvmeaio/nvmeaio/device/ascend"
	"github.com/nvmeaio/nvmeaio/internal/size"
)

const (
	p2pFloats = 8
	p2pSize   = 64 * mib
	p2pRounds = 3

	// p2pGrace is how long the ranks get to stop after a failure. HCCL cannot
	// always be interrupted, and its own timeouts run to half an hour.
	p2pGrace = 3 * time.Second
)

// P2POptions configure [P2P]. The zero value works in the current folder.
type P2POptions struct {
	// Folder holds the temporary file. "" is the current folder.
	Folder string
	// Size is the length of the larger transfer in bytes. 0 is 64 MiB, or less
	// if the custom operators cannot move that. A larger size than they can move is refused before any write.
	Size int64
	// Custom uses HcclSendCustom and HcclRecvCustom.
	Custom bool
}

// A P2PReport is the result of [P2P].
type P2PReport struct {
	DeviceLibrary string    `json:"device_library"` // the AscendCL in use
	Devices       int       `json:"devices"`
	Custom        bool      `json:"custom"`
	Size          int64     `json:"io_size"` // of the larger transfer; 0 if it did not finish
	Pairs         []P2PPair `json:"pairs"`
	Verified      bool      `json:"verified"` // every byte arrived as it was sent
}

// A P2PPair is an even rank and the odd rank that it sends to.
type P2PPair struct {
	Sender         int       `json:"sender"`
	Receiver       int       `json:"receiver"`
	Output         []float32 `json:"output"` // the floats that arrived
	BytesPerSecond float64   `json:"bytes_per_second"`
}

// P2P checks transfers between the Ascend NPUs of this machine, of which there
// must be an even number. Each even rank takes 8 floats with its device id
// through a file and the copy hook, and sends them to the next rank. A larger
// transfer then goes the same way and is timed.
//
// Once the devices are counted, it returns the report so far with any error.
// A wrong byte matches [ErrMismatch]. After a failure or the end of ctx it
// returns within seconds; ranks that are stuck in HCCL are then left to release
// their devices when it lets them go.
func P2P(ctx context.Context, opts P2POptions) (*P2PReport, error) {
	if opts.Size < 0 {
		return nil, fmt.Errorf("size %d must not be negative", opts.Size)
	}
	dir, err := openFolder(opts.Folder)
	if err != nil {
		return nil, err
	}
	runtime, err := ascend.Probe()
	if err != nil {
		return nil, err
	}
	report := P2PReport{DeviceLibrary: runtime.Library, Devices: runtime.Devices, Custom: opts.Custom, Pairs: []P2PPair{}}
	if report.Devices == 0 || report.Devices%2 != 0 {
		return &report, fmt.Errorf("the check needs an even number of NPUs, at least 2, and there are %d (ASCEND_RT_VISIBLE_DEVICES selects some)", report.Devices)
	}
	if err := dir.require(report.Devices/2, cmp.Or(opts.Size, p2pSize)); err != nil {
		return &report, err
	}

	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	x := &exchange{ctx: ctx, fail: fail, report: report}
	done := make(chan error, 1)
	go func() { done <- x.run(dir, opts) }()
	select {
	case err = <-done:
	case <-ctx.Done():
		select {
		case err = <-done:
		case <-time.After(p2pGrace):
			err = errors.Join(context.Cause(ctx), errors.New("gave up on the ranks that still wait in HCCL"))
		}
	}
	x.update(func(r *P2PReport) {
		report = *r
		report.Pairs = slices.Clone(r.Pairs)
	})
	return &report, err
}

// String returns the report for people.
func (r *P2PReport) String() string {
	var b strings.Builder
	fmt.Fprintf(&b, "Found %d NPU device(s) available\n", r.Devices)
	for _, p := range r.Pairs {
		fmt.Fprintf(&b, "rankId: %d, output: [ %s ]\n", p.Receiver, strings.Trim(fmt.Sprint(p.Output), "[]"))
	}
	if !r.Verified {
		return b.String()
	}
	how := "HcclSend, all pairs at once"
	if r.Custom {
		how = "HcclSendCustom, all pairs at once, set-up of the channel included"
	}
	fmt.Fprintf(&b, "\nbandwidth of %s through %s\n", size.Format(r.Size), how)
	for _, p := range r.Pairs {
		fmt.Fprintf(&b, "rank %d -> %d: %s GiB/s\n", p.Sender, p.Receiver, figure(p.BytesPerSecond/gib))
	}
	fmt.Fprintf(&b, "\nverified every byte, with the runtime %s\n", r.DeviceLibrary)
	return b.String()
}
