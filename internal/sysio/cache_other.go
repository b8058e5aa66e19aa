//go:build !linux

package sysio

import "os"

// Cache stands in for the Linux one, which carries the documentation.
type Cache struct{}

func OpenCache(int, int64) *Cache                   { return nil }
func (*Cache) Has(int64, int64) bool                { return false }
func (*Cache) View(int64, int64, func([]byte)) bool { return false }
func (*Cache) OpenRange(int, int64, int64) *os.File { return nil }
func (*Cache) Close()                               {}
