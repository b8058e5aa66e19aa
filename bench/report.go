package bench

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/internal/size"
	"github.com/nvmeaio/nvmeaio/pinmem"
)

// Setup says what was measured: the values really in use, not those asked for.
type Setup struct {
	Folder      string      `json:"folder"`
	Filesystem  string      `json:"filesystem"`
	Size        int64       `json:"io_size"`
	Backend     aio.Backend `json:"backend"`
	Direct      bool        `json:"direct"` // O_DIRECT, as opposed to buffered I/O
	BlockSize   int         `json:"block_size"`
	QueueDepth  int         `json:"queue_depth"`
	Parallelism int         `json:"io_parallel"`
	// SingleSubmit and OverlapEvents are DeepSpeed's settings of those names.
	SingleSubmit  bool `json:"single_submit"`
	OverlapEvents bool `json:"overlap_events"`
	// Device is where the data began and ended, if not on the host, and DeviceLibrary its runtime.
	Device        string `json:"device,omitempty"`
	DeviceLibrary string `json:"device_library,omitempty"`
	// Notes name each way in which the machine held the engine back, and why.
	Notes []string `json:"notes,omitempty"`
}

// newSetup is called after some I/O, which is when an engine learns what it cannot have.
func newSetup(dir folder, n int64, engine *aio.Engine, file *aio.File, buffer *pinmem.Buffer) Setup {
	s := setupOf(dir, n, engine.Config(), engine.Status(), file.Mode())
	hostWindow{buffer: buffer}.describe(&s)
	return s
}

func setupOf(dir folder, n int64, config aio.Config, status aio.Status, mode aio.Mode) Setup {
	s := Setup{
		Folder: dir.path, Filesystem: dir.filesystem, Size: n,
		Backend: status.Backend, Direct: mode.Direct,
		BlockSize: config.BlockSize, QueueDepth: config.QueueDepth, Parallelism: config.Parallelism,
		SingleSubmit: config.SingleSubmit, OverlapEvents: !config.Lockstep,
	}
	note := func(applies bool, what, why string) {
		if applies && why != "" {
			s.Notes = append(s.Notes, what+": "+why)
		}
	}
	note(status.Backend != aio.IOURing, "io_uring is not in use", status.BackendReason)
	note(!mode.Direct, "I/O is buffered", mode.Reason)
	note(status.Backend == aio.IOURing, "the buffer is not registered with the ring", status.UnregisteredReason)
	note(dir.filesystem == "tmpfs" || dir.filesystem == "ramfs", "no disk was measured", dir.filesystem+" keeps its files in memory")
	return s
}

func (s Setup) describe(b *strings.Builder) { describeAll(b, []Setup{s}) }

// describeAll says once what several setups have in common.
func describeAll(b *strings.Builder, setups []Setup) {
	said := map[string]bool{}
	say := func(label, format string, args ...any) {
		if line := fmt.Sprintf("%-8s %s\n", label, fmt.Sprintf(format, args...)); !said[line] {
			said[line] = true
			b.WriteString(line)
		}
	}
	for _, s := range setups {
		mode := "buffered"
		if s.Direct {
			mode = "direct"
		}
		say("backend", "%s, %s I/O", s.Backend, mode)
	}
	for _, s := range setups {
		say("folder", "%s (%s)", s.Folder, s.Filesystem)
		if s.Device != "" {
			say("device", "%s through %s", s.Device, s.DeviceLibrary)
		}
	}
	for _, s := range setups {
		say("work", "%s in %v", size.Format(s.Size), Setting{s.SingleSubmit, s.OverlapEvents, s.Parallelism, s.QueueDepth, s.BlockSize})
		for _, note := range s.Notes {
			say("note", "%s", note)
		}
	}
}

// A Report is the result of [Run].
type Report struct {
	// Setup is that of the first folder. Direct is true only if it is in all, and Notes has the notes of all.
	Setup
	Pattern Pattern `json:"pattern"`
	// ReadPercent is the share of reads in a mixed run, and otherwise 0.
	ReadPercent int       `json:"read_percent,omitempty"`
	Loops       int       `json:"loops"`
	Verified    bool      `json:"verified"` // every byte read back as it was written
	Write       Direction `json:"write"`
	Read        Direction `json:"read"`
	// Folders has each folder's part in a run on several, where Write and Read are the totals.
	Folders []FolderReport `json:"folders,omitempty"`
}

// A FolderReport is one folder's part in a [Report]. Its times end when its own
// ops do, and its CPU time per GiB is the run's.
type FolderReport struct {
	Setup
	Write Direction `json:"write"`
	Read  Direction `json:"read"`
}

// A Direction sums up the timed reads, or the timed writes.
// IOPS and latency are those of the requests that the kernel saw, a block each.
type Direction struct {
	Bytes            int64         `json:"bytes"`
	Seconds          float64       `json:"seconds"`
	BytesPerSecond   float64       `json:"bytes_per_second"`
	IOPS             float64       `json:"iops"`
	LatencyP50       time.Duration `json:"latency_p50_ns"`
	LatencyP99       time.Duration `json:"latency_p99_ns"`
	CPUSecondsPerGiB float64       `json:"cpu_seconds_per_gib"`
}

// String returns the report as a table for people.
func (r *Report) String() string {
	var b strings.Builder
	var setups []Setup
	if len(r.Folders) == 0 {
		setups = []Setup{r.Setup}
	}
	lines := [][]string{{"", "GiB/s", "IOPS", "p50 latency", "p99 latency", "CPU s/GiB"}, r.Write.cells("write")}
	reads := [][]string{r.Read.cells("read")}
	for _, f := range r.Folders {
		setups = append(setups, f.Setup)
		lines, reads = append(lines, f.Write.cells("  "+f.Folder)), append(reads, f.Read.cells("  "+f.Folder))
	}
	describeAll(&b, setups)
	if r.ReadPercent > 0 {
		fmt.Fprintf(&b, "pattern  %s, %d%% reads mixed with writes\n", r.Pattern, r.ReadPercent)
	} else if r.Pattern == Random {
		fmt.Fprintf(&b, "pattern  %s\n", r.Pattern)
	}
	b.WriteString("\n")
	table(&b, append(lines, reads...))
	if r.Verified {
		fmt.Fprintf(&b, "\nverified %s in %s\n", size.Format(r.checked()), plural(r.Loops, "loop"))
	} else {
		fmt.Fprintf(&b, "\nNOT VERIFIED: loop %d read back wrong data\n", r.Loops)
	}
	return b.String()
}

// checked is the bytes that were read and verified. A mixed run reads its writes back outside the timed work.
func (r *Report) checked() int64 {
	if r.ReadPercent > 0 {
		return r.Read.Bytes + r.Write.Bytes
	}
	return r.Read.Bytes
}

func (d Direction) cells(name string) []string {
	return []string{
		name, figure(d.BytesPerSecond / gib), figure(d.IOPS),
		formatSeconds(d.LatencyP50.Seconds()), formatSeconds(d.LatencyP99.Seconds()), figure(d.CPUSecondsPerGiB),
	}
}

// table writes lines of cells in aligned columns.
func table(b *strings.Builder, lines [][]string) {
	var aligned strings.Builder
	w := tabwriter.NewWriter(&aligned, 0, 0, 2, ' ', 0)
	for _, cells := range lines {
		fmt.Fprintln(w, strings.Join(cells, "\t"))
	}
	_ = w.Flush() // a Builder takes everything
	for line := range strings.Lines(aligned.String()) {
		b.WriteString(strings.TrimRight(line, " \n") + "\n")
	}
}

// figure prints three significant digits, and more rather than an exponent.
func figure(v float64) string {
	if v <= 0 {
		return "0"
	}
	return strconv.FormatFloat(v, 'f', max(2-int(math.Floor(math.Log10(v))), 0), 64)
}

func formatSeconds(s float64) string {
	switch {
	case s < 1e-3:
		return figure(s*1e6) + " µs"
	case s < 1:
		return figure(s*1e3) + " ms"
	}
	return figure(s) + " s"
}

func plural(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}
