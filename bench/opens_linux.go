package bench

import (
	"encoding/binary"
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// watchOpens has the kernel report what is opened in the folders during do, by any call
// and any process. The result has each folder that was listed or had something opened
// in it, with the number of files among that.
//
// The kernel queues 16384 opens by default and drops the rest, so high counts are too low.
func watchOpens(folders []string, do func() error) (map[string]int, error) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil, skip("opens cannot be watched: " + os.NewSyscallError("inotify_init1", err).Error())
	}
	defer func() { _ = unix.Close(fd) }() // it was only read
	watched := make(map[int32]string, len(folders))
	for _, path := range folders {
		wd, err := unix.InotifyAddWatch(fd, path, unix.IN_OPEN)
		if err != nil {
			return nil, skip("opens cannot be watched: " + os.NewSyscallError("inotify_add_watch", err).Error())
		}
		watched[int32(wd)] = path
	}
	if err := do(); err != nil {
		return nil, err
	}

	opened, buffer := map[string]int{}, make([]byte, 64*kib)
	for {
		n, err := unix.Read(fd, buffer)
		if errors.Is(err, unix.EAGAIN) {
			return opened, nil
		} else if err != nil {
			return nil, os.NewSyscallError("read", err)
		}
		for events := buffer[:n]; len(events) > 0; {
			var event unix.InotifyEvent
			size, err := binary.Decode(events, binary.NativeEndian, &event)
			if err != nil {
				return nil, err
			}
			events = events[size+int(event.Len):]
			if event.Mask&unix.IN_OPEN == 0 {
				continue
			}
			files := opened[watched[event.Wd]]
			if event.Mask&unix.IN_ISDIR == 0 {
				files++
			}
			opened[watched[event.Wd]] = files
		}
	}
}
