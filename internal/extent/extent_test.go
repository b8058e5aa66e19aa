package extent

import (
	"bytes"
	"math/rand/v2"
	"testing"
)

func TestSetMatchesABitmap(t *testing.T) {
	const size = 400
	rng := rand.New(rand.NewPCG(1, 2))
	var s Set
	free := make([]byte, size)
	for step := range 20000 {
		off, n := rng.IntN(size), 1+rng.IntN(12)
		switch r := rng.IntN(100); {
		case r == 0:
			s.Cut(int64(off))
			clear(free[off:])
		case r < 70:
			if off+n <= size && !bytes.Contains(free[off:off+n], []byte{1}) {
				s.Add(int64(off), int64(n))
				copy(free[off:], bytes.Repeat([]byte{1}, n))
			}
		default:
			want := bytes.Index(free, bytes.Repeat([]byte{1}, n))
			got, ok := s.Take(int64(n))
			if ok != (want >= 0) || ok && int(got) != want {
				t.Fatalf("step %d: Take(%d) = %d, %v; want %d", step, n, got, ok, want)
			}
			if ok {
				clear(free[want : want+n])
			}
		}
		seen := make([]byte, size)
		for off, n := range s.All() {
			copy(seen[off:], bytes.Repeat([]byte{1}, int(n)))
		}
		tail := size - len(bytes.TrimRight(free, "\x01"))
		if !bytes.Equal(seen, free) || int(s.Total()) != bytes.Count(free, []byte{1}) || int(s.Tail(size)) != tail {
			t.Fatalf("step %d: the set and the bitmap differ", step)
		}
	}
}

func TestDoubleFreePanics(t *testing.T) {
	var s Set
	s.Add(10, 10)
	defer func() {
		if recover() == nil {
			t.Error("an overlapping Add went unnoticed")
		}
	}()
	s.Add(19, 5)
}
