//go:build !linux

package aio

import "github.com/nvmeaio/nvmeaio/internal/sysio"

func newRing(*lane) (driver, error) { return nil, sysio.Supported() }
