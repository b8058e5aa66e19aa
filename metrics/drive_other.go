//go:build !linux

package metrics

import "strconv"

// driveName stands in for the Linux one. No store opens on other systems.
func driveName(number uint64) string { return strconv.FormatUint(number, 10) }
