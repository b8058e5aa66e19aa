package swap_test

import (
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/nvmeaio/nvmeaio/swap"
)

// emptyShapes lie on both sides of the reference library's limit.
var emptyShapes = []struct {
	shape    []int64
	writable bool
}{
	{[]int64{1 << 32, 1 << 32, 0}, false},
	{[]int64{1<<63 - 1, 3, 0, 5}, false},
	{[]int64{1 << 22, 1 << 22, 1 << 22, 0}, false},
	{[]int64{1<<32 + 1, 1<<32 - 1, 0}, true},
	{[]int64{1 << 32, 0, 1 << 32}, true},
	{[]int64{0, 1<<63 - 1, 1<<63 - 1}, true},
}

func TestShapeThatOverflowsIsStoredButNeverWritten(tt *testing.T) {
	t := modelRig{tt}
	for _, c := range emptyShapes {
		ctx, path := t.Context(), t.path("store")
		tensors := []swap.Tensor{t.tensor("a", swap.U8, 3), t.tensor("vast", swap.F64, c.shape...)}
		s := t.store(path, swap.Options{})
		t.check(errors.Join(s.Put(ctx, tensors...), s.Commit(ctx), s.Close()))
		s = t.store(path, swap.Options{})
		t.wantStore(s, tensors, nil)

		for name, write := range map[string]func(dir string) error{
			"export": func(dir string) error { return s.Export(ctx, dir, swap.ExportOptions{}) },
			"shards": func(dir string) error { return s.Export(ctx, dir, swap.ExportOptions{ShardSize: 1}) },
			"save":   func(dir string) error { return swap.SaveSafetensors(ctx, dir, tensors, swap.SaveOptions{}) },
		} {
			dir := t.TempDir()
			err := write(dir)
			if c.writable {
				t.check(err)
				t.same(t.loadAll(t.open(dir, nil)), tensors)
				continue
			}
			left, _ := os.ReadDir(dir)
			if e, ok := errors.AsType[*swap.Error](err); !ok || e.Name != "vast" || !strings.Contains(err.Error(), "overflows") || len(left) > 0 {
				t.Errorf("%s of shape %v: got %v, and the files %v", name, c.shape, err, left)
			}
		}
	}
}
