package bench

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
)

// ErrMismatch means that data read back differs from what was written.
var ErrMismatch = errors.New("verification failed")

// A pattern is an endless, incompressible file in which no 8-byte word repeats,
// so a lost, stale or misplaced block shows as surely as a flipped bit.
// Offsets into it are multiples of 8.
type pattern uint64

func newPattern() pattern { return pattern(rand.Uint64()) }

// fill sets p to the pattern's bytes at off.
func (s pattern) fill(p []byte, off int64) {
	const step = 0x9e3779b97f4a7c15
	x := uint64(s) + uint64(off/8)*step
	for ; len(p) >= 8; p = p[8:] {
		binary.LittleEndian.PutUint64(p, scramble(x))
		x += step
	}
	var tail [8]byte
	binary.LittleEndian.PutUint64(tail[:], scramble(x))
	copy(p, tail[:])
}

// scramble is a bijection, which keeps the words distinct.
func scramble(x uint64) uint64 {
	x = (x ^ x>>32) * 0xd6e8feb86659fd93
	return x ^ x>>32
}

// verify names the first byte of p that is not the pattern's at off.
func (s pattern) verify(p []byte, off int64) error {
	var want [16 * kib]byte
	for len(p) > 0 {
		n := min(len(p), len(want))
		s.fill(want[:n], off)
		if !bytes.Equal(p[:n], want[:n]) {
			i := 0
			for p[i] == want[i] {
				i++
			}
			return fmt.Errorf("%w: byte %d reads as %#02x, but %#02x was written", ErrMismatch, off+int64(i), p[i], want[i])
		}
		p, off = p[n:], off+int64(n)
	}
	return nil
}
