package handle

import "golang.org/x/sys/unix"

// descriptorLimit returns the soft RLIMIT_NOFILE.
func descriptorLimit() uint64 {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return 1024 // the kernel's default
	}
	return limit.Cur
}
