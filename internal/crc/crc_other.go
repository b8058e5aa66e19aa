//go:build !amd64 || purego

package crc

import "hash/crc32"

// Checksum returns what crc32.ChecksumIEEE does.
func Checksum(p []byte) uint32 { return crc32.ChecksumIEEE(p) }
