package accel

import (
	"fmt"
	"io/fs"

	"github.com/nvmeaio/nvmeaio/device"
	"github.com/nvmeaio/nvmeaio/device/internal/dl"
)

// Load returns the best of the libraries found that loads and that bind accepts.
// missing is the error's text if none was found.
func Load(found device.Finding, missing string, bind func(*dl.Library) error) (*dl.Library, error) {
	if len(found.Paths) == 0 {
		return nil, notFoundError(fmt.Sprintf("%s (aiobench doctor lists the places searched)", missing))
	}
	return dl.OpenFirst(found.Paths, bind)
}

type notFoundError string

func (e notFoundError) Error() string      { return string(e) }
func (notFoundError) Is(target error) bool { return target == fs.ErrNotExist }
