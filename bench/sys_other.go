//go:build !linux

package bench

import (
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"time"
)

// Every run starts with statFilesystem, so the rest is never reached.
var errNotLinux = fmt.Errorf("the benchmarks need Linux: %w", errors.ErrUnsupported)

func statFilesystem(string) (string, int64, error) { return "", 0, errNotLinux }
func volumeOf(os.FileInfo) uint64                  { return 0 }
func cpuTime() time.Duration                       { return 0 }
func mappableMemory() int64                        { return math.MaxInt64 }
func availableMemory() int64                       { return 0 }
func storageReads() int64                          { return 0 }
func pread(uintptr, []byte, int64) error           { return errNotLinux }
func ownProcessGroup(*exec.Cmd)                    {}

func sleepInKernel(d time.Duration) { time.Sleep(d) }

func watchPeakMemory() (func() int64, error) { return nil, errNotLinux }

func watchOpens([]string, func() error) (map[string]int, error) { return nil, errNotLinux }
