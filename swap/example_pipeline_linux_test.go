package swap_test

import (
	"context"
	"fmt"
	"os"

	"github.com/nvmeaio/nvmeaio/pinmem"
	"github.com/nvmeaio/nvmeaio/swap"
)

func ExampleStore_Sweep() {
	ctx := context.Background()
	store, err := swap.Open(os.TempDir(), swap.Options{Temporary: true})
	must(err)
	defer store.Close()
	shape := []int64{1000, 1000}
	must(store.PutZeros(ctx, swap.Info{Name: "w", DType: swap.F32, Shape: shape}))

	// Gradients go to the disk while the next ones are computed.
	behind := store.WriteBehind(ctx, 8<<20)
	grad, err := behind.Alloc(swap.Info{Name: "g", DType: swap.F32, Shape: shape, Scratch: true})
	must(err)
	for g, i := pinmem.View[float32](grad.Data), 0; i < len(g); i++ {
		g[i] = 2
	}
	must(behind.Put(grad))
	must(behind.Close())

	// One step of gradient descent over 8 MB of state, in 1 MiB of memory.
	groups := []swap.Group{{Update: []string{"w"}, Read: []string{"g"}}}
	must(store.Sweep(ctx, groups, swap.SweepOptions{Budget: 1 << 20}, func(t swap.Tile) error {
		w, g := pinmem.View[float32](t.Update[0]), pinmem.View[float32](t.Read[0])
		for i := range w {
			w[i] -= 0.25 * g[i]
		}
		return nil
	}))
	must(store.Commit(ctx))

	for tensor, err := range store.Prefetch(ctx, []string{"w", "g"}, 8<<20) {
		must(err)
		fmt.Println(tensor.Name, pinmem.View[float32](tensor.Data)[999_999])
	}
	// Output:
	// w -0.5
	// g 2
}
