//go:build !cgo || !linux

package nvshmem

import "github.com/nvmeaio/nvmeaio/device/internal/dl"

func libraryVersion(string) (string, error) { return "", dl.Supported() }
