package accel

import (
	"time"

	"golang.org/x/sys/unix"
)

// pause is finer than time.Sleep, which takes a millisecond in an idle process.
// That costs a thread, so longer pauses are left to Go.
func pause(d time.Duration) {
	if d >= time.Millisecond {
		time.Sleep(d)
		return
	}
	_ = unix.Nanosleep(new(unix.NsecToTimespec(int64(d))), nil) // an early end does no harm
}
