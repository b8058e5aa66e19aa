package bench

import (
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// cpuTime is the user and system time of all the process's threads, the kernel's io_uring workers among them.
func cpuTime() time.Duration {
	var t unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &t) // fails only on a bad clock or address
	return time.Duration(t.Nano())
}

func statFilesystem(path string) (name string, free int64, err error) {
	var fs unix.Statfs_t
	if err := unix.Statfs(path, &fs); err != nil {
		return "", 0, &os.PathError{Op: "statfs", Path: path, Err: err}
	}
	free = math.MaxInt64
	if unit := uint64(fs.Frsize); fs.Blocks > 0 && unit > 0 && fs.Bavail < math.MaxInt64/unit {
		free = int64(fs.Bavail * unit)
	}
	if name = mountType(path); name == "" {
		name = fmt.Sprintf("filesystem %#x", fs.Type)
	}
	return name, free, nil
}

func volumeOf(info os.FileInfo) uint64 {
	if stat, ok := info.Sys().(*syscall.Stat_t); ok {
		return stat.Dev
	}
	return 0
}

// mountType asks the mount table, since statfs cannot tell ext2, ext3 and ext4 apart, nor one FUSE from another.
func mountType(path string) string {
	dir, err := os.Open(path)
	if err != nil {
		return ""
	}
	defer dir.Close()
	id := procValue(fmt.Sprintf("/proc/self/fdinfo/%d", dir.Fd()), "mnt_id:")
	_, after, _ := strings.Cut(procValue("/proc/self/mountinfo", id+" "), " - ")
	name, _, _ := strings.Cut(after, " ")
	return name
}

// procValue returns the rest of the file's first line that starts with prefix, or "".
func procValue(path, prefix string) string {
	text, _ := os.ReadFile(path)
	for line := range strings.Lines(string(text)) {
		if rest, ok := strings.CutPrefix(line, prefix); ok {
			return strings.TrimSpace(rest)
		}
	}
	return ""
}

// mappableMemory is the lower of ulimit -v and ulimit -d.
func mappableMemory() int64 {
	most := uint64(math.MaxInt64)
	for _, resource := range []int{unix.RLIMIT_AS, unix.RLIMIT_DATA} {
		var limit unix.Rlimit
		if unix.Getrlimit(resource, &limit) == nil {
			most = min(most, limit.Cur)
		}
	}
	return int64(most)
}

// availableMemory is what the machine can spare, or the container's limit if that is less.
func availableMemory() int64 {
	available := mappableMemory()
	if n, err := strconv.ParseInt(strings.TrimSuffix(procValue("/proc/meminfo", "MemAvailable:"), " kB"), 10, 64); err == nil {
		available = min(available, n*kib)
	}
	for _, path := range []string{
		"/sys/fs/cgroup" + procValue("/proc/self/cgroup", "0::") + "/memory.max",
		"/sys/fs/cgroup/memory.max",
		"/sys/fs/cgroup/memory/memory.limit_in_bytes",
	} {
		if n, err := strconv.ParseInt(procValue(path, ""), 10, 64); err == nil {
			available = min(available, n)
		}
	}
	return available
}

// storageReads is the bytes that the process has had fetched from storage, or 0 if the kernel
// does not count them. Unlike rchar it covers io_uring, and leaves out hits in the page cache.
func storageReads() int64 {
	n, _ := strconv.ParseInt(procValue("/proc/self/io", "read_bytes:"), 10, 64)
	return n
}

// pread fills p with the bare system call.
func pread(fd uintptr, p []byte, off int64) error {
	n, err := unix.Pread(int(fd), p, off)
	if err == nil && n < len(p) {
		return io.ErrUnexpectedEOF
	}
	return os.NewSyscallError("pread", err)
}

// ownProcessGroup keeps a Ctrl-C from reaching cmd, whose early end would look like a failure of its own.
func ownProcessGroup(cmd *exec.Cmd) { cmd.SysProcAttr = &unix.SysProcAttr{Setpgid: true} }

// sleepInKernel blocks the thread. time.Sleep rounds up to a millisecond in an idle process.
func sleepInKernel(d time.Duration) {
	for t := unix.NsecToTimespec(int64(d)); d > 0 && errors.Is(unix.Nanosleep(&t, &t), unix.EINTR); {
	}
}

// watchPeakMemory returns a function that gives the most resident bytes since this call.
func watchPeakMemory() (peak func() int64, err error) {
	return func() int64 {
		n, _ := strconv.ParseInt(strings.TrimSuffix(procValue("/proc/self/status", "VmHWM:"), " kB"), 10, 64)
		return n * kib
	}, os.WriteFile("/proc/self/clear_refs", []byte("5"), 0)
}
