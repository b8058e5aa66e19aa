package swap

import (
	"bytes"
	"fmt"
	"sync/atomic"
	"testing"
)

// Blocks are larger than 4 KiB wherever pages are, as on many arm64 machines.
func TestSmallReadsCoverWholeLargeBlocks(t *testing.T) {
	const block = 16 << 10
	for _, writtenWith := range []int64{block, 4096} {
		d := newSimDisk(writtenWith)
		s := openSim(t, d, Options{})
		var want []Tensor
		var names []string
		for i, size := range []int{100, 4096, 5000, block, block + 4096, chunkSize + 1, 100} {
			want, names = append(want, randomTensor(fmt.Sprint(i), uint64(i), size)), append(names, fmt.Sprint(i))
		}
		noError(t, s.Put(t.Context(), want...))
		noError(t, s.Commit(t.Context()))
		noError(t, s.Compact(t.Context(), nil))
		noError(t, s.Close())

		d = d.killed()
		d.align = block
		// The engine merges only requests that leave no gap between them.
		var partial atomic.Int64
		d.before = func(c simCall) error {
			if c.off%block != 0 || c.n%block != 0 {
				partial.Add(1)
			}
			return nil
		}
		s = openSim(t, d, Options{ReadOnly: true})
		partial.Store(0)
		i := 0
		for loan, err := range s.Prefetch(t.Context(), names, 1<<20) {
			noError(t, err)
			if !bytes.Equal(loan.Data, want[i].Data) {
				t.Errorf("written with blocks of %d, Prefetch gives other bytes for tensor %d", writtenWith, i)
			}
			i++
		}
		for _, w := range want[:len(want)-2] {
			got := make([]byte, len(w.Data))
			_, err := s.Get(t.Context(), w.Name, got)
			if noError(t, err); !bytes.Equal(got, w.Data) {
				t.Errorf("written with blocks of %d, Get gives other bytes for tensor %s", writtenWith, w.Name)
			}
		}
		if n := partial.Load(); writtenWith == block && n > 0 {
			t.Errorf("%d reads cover only a part of a block", n)
		}
	}
}
