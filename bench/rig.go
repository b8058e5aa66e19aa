package bench

import (
	"cmp"
	"context"
	"errors"
	"os"
	"runtime/debug"
	"slices"
	"time"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/internal/sysio"
	"github.com/nvmeaio/nvmeaio/pinmem"
)

// A rig hands one row its files, memory and engines, and releases them when the row ends.
type rig struct {
	ctx       context.Context
	dir       folder
	size      int64
	minSample time.Duration
	setup     *Setup // the first fixture fills it in
	python    string // "" if there is none
	cleanups  []func() error

	optimKernel string // set by the rows that depend on it
}

func (r *rig) cleanup(f func() error) { r.cleanups = append(r.cleanups, f) }

func (r *rig) close() (err error) {
	for _, f := range slices.Backward(r.cleanups) {
		err = errors.Join(err, f())
	}
	return errors.Join(err, r.dir.tidy())
}

// timed makes a side of a batch.
func (r *rig) timed(name string, b batch) side {
	return side{name: name, verify: b.verify, run: func() (sample, error) { return b.sample(r.ctx, r.minSample) }}
}

// allocPinned returns memory that lasts as long as the row.
func (r *rig) allocPinned(n int) (*pinmem.Buffer, error) {
	buffer, err := pinmem.Alloc(n)
	if err == nil {
		r.cleanup(buffer.Free)
	}
	return buffer, err
}

// A fixture is where most rows start: a written file of the rig's size,
// an engine with the zero Config that has it open, and a pinned buffer of the same size.
type fixture struct {
	*rig
	engine *aio.Engine
	file   *aio.File
	raw    *os.File
	pinned []byte
	data   *pattern // what the file holds, until a peer writes to it
}

// withFixture adapts a row that starts from a fixture.
func withFixture(setup func(fixture) ([]side, error)) func(*rig) ([]side, error) {
	return func(r *rig) ([]side, error) {
		f, err := newFixture(r)
		if err != nil {
			return nil, err
		}
		return setup(f)
	}
}

func newFixture(r *rig) (fixture, error) {
	raw, err := r.dir.create()
	if err != nil {
		return fixture{}, err
	}
	r.cleanup(raw.Close)
	buffer, err := r.allocPinned(int(r.size))
	if err != nil {
		return fixture{}, err
	}
	f, err := fixture{rig: r, raw: raw, pinned: buffer.Bytes(), data: new(newPattern())}.through(aio.Config{})
	if err != nil {
		return fixture{}, err
	}
	f.data.fill(f.pinned, 0)
	if err := f.writes(f.pinned, whole(f.pinned)).do(); err != nil {
		return fixture{}, err
	}
	// Otherwise the first rounds would compete with the drive's own flushing.
	if err := f.file.Sync(); err != nil {
		return fixture{}, err
	}
	if r.setup.Backend == "" {
		*r.setup = newSetup(r.dir, r.size, f.engine.Config(), f.engine.Status(), f.file.Mode())
		hostWindow{buffer, f.pinned}.describe(r.setup)
	}
	return f, nil
}

// requireDirect is for rows that have no fixture. It skips them where I/O is
// buffered, and fills in the setup as a fixture would.
func (r *rig) requireDirect() error {
	trial := &rig{ctx: r.ctx, dir: r.dir, size: mib, setup: r.setup}
	f, err := newFixture(trial)
	if err == nil && !f.file.Mode().Direct {
		err = errBuffered
	}
	r.setup.Size = r.size
	return cmp.Or(trial.close(), err)
}

// peakResident times do, and counts the most MiB that the process had resident meanwhile.
func peakResident(do func() error) (s sample, _ error) {
	debug.FreeOSMemory()
	peak, err := watchPeakMemory()
	if err != nil {
		return s, skip("the peak of resident memory cannot be measured: " + err.Error())
	}
	err = s.time(do)
	s.count = float64(peak()) / mib
	return s, err
}

// through returns the same file and buffer under a new engine.
func (f fixture) through(config aio.Config) (fixture, error) {
	engine, err := aio.New(config)
	if err != nil {
		return fixture{}, err
	}
	f.cleanup(engine.Close)
	f.engine = engine
	f.file, err = engine.NewFile(f.raw)
	return f, err
}

// A layout cuts a buffer into equal pieces, and says where in the file each belongs.
type layout struct {
	piece   int
	offsets []int64
	order   []int // which piece goes to each offset; nil is one after another
}

func whole(p []byte) layout { return layout{piece: len(p), offsets: []int64{0}} }

func (l layout) each(p []byte, visit func(i int, piece []byte, off int64)) {
	for i, off := range l.offsets {
		at := i
		if l.order != nil {
			at = l.order[i]
		}
		visit(i, p[at*l.piece:(at+1)*l.piece], off)
	}
}

func (l layout) bytes() int64 { return int64(l.piece) * int64(len(l.offsets)) }

// A direction is fixture.reads or fixture.writes.
type direction func(fixture, []byte, layout) batch

// submits is a batch that makes an op for each piece of p, submits them at once and waits.
func (f fixture) submits(newOp func(*aio.File, []byte, int64) *aio.Op, p []byte, l layout) batch {
	ops := make([]*aio.Op, len(l.offsets))
	return batch{bytes: l.bytes(), ops: int64(len(ops)), do: func() error {
		l.each(p, func(i int, piece []byte, off int64) { ops[i] = newOp(f.file, piece, off) })
		return f.engine.Do(f.ctx, ops...)
	}}
}

// reads is a batch that reads the pieces of p through the engine.
func (f fixture) reads(p []byte, l layout) batch {
	b := f.submits(aio.NewRead, p, l)
	if !f.file.Mode().Direct {
		b.before = f.cold
	}
	b.verify = func() error { return f.verifyRead(p, l, b.do) }
	return b
}

// writes is a batch that writes the pieces of p through the engine.
func (f fixture) writes(p []byte, l layout) batch {
	b := f.submits(aio.NewWrite, p, l)
	if !f.file.Mode().Direct {
		b = b.then(f.file.Sync) // or only the page cache would be timed
	}
	b.verify = func() error {
		*f.data = newPattern()
		l.each(p, func(_ int, piece []byte, off int64) { f.data.fill(piece, off) })
		if err := b.do(); err != nil {
			return err
		}
		return f.reads(p, l).verify()
	}
	return b
}

// verifyRead checks that read puts the file's data into the pieces of p.
func (f fixture) verifyRead(p []byte, l layout, read func() error) error {
	clear(p[:l.bytes()])
	err := read()
	l.each(p, func(_ int, piece []byte, off int64) {
		if err == nil {
			err = f.data.verify(piece, off)
		}
	})
	return err
}

// cold empties the page cache of the file.
func (f fixture) cold() error { return sysio.DropCache(f.raw) }

// then returns b with one more timed step.
func (b batch) then(step func() error) batch {
	first := b.do
	b.do = func() error {
		if err := first(); err != nil {
			return err
		}
		return step()
	}
	return b
}
