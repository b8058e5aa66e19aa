//go:build !cgo || !linux

package cuda

import (
	"github.com/nvmeaio/nvmeaio/device/internal/accel"
	"github.com/nvmeaio/nvmeaio/device/internal/dl"
)

func load() (accel.Runtime, error) { return accel.Runtime{}, dl.Supported() }
