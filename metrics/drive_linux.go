package metrics

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// driveName returns a device number as lsblk shows it.
func driveName(number uint64) string {
	return fmt.Sprintf("%d:%d", unix.Major(number), unix.Minor(number))
}
