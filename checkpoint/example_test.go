//go:build linux

package checkpoint_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/nvmeaio/nvmeaio/checkpoint"
	"github.com/nvmeaio/nvmeaio/pinmem"
	"github.com/nvmeaio/nvmeaio/swap"
)

// Three ranks save a step, and two restore it. In a real job each rank is a process.
func Example() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx := context.Background()
	dir, err := os.MkdirTemp("", "example")
	check(err)
	defer func() { check(os.RemoveAll(dir)) }()
	repo, err := checkpoint.Open(ctx, filepath.Join(dir, "checkpoints"))
	check(err)
	defer repo.Close()

	weights := []float32{1, 2, 3, 4, 5}
	split := map[string]int64{"w": int64(len(weights))}
	for rank := range 3 {
		store, err := swap.Open(dir, swap.Options{Temporary: true})
		check(err)
		start, end := checkpoint.Rows(split["w"], rank, 3)
		info := swap.Info{Name: "w", DType: swap.F32, Shape: []int64{end - start}}
		check(store.Put(ctx, swap.Tensor{Info: info, Data: pinmem.Bytes(weights[start:end])}))
		check(store.Commit(ctx))
		check(repo.Save(ctx, 100, store, checkpoint.SaveOptions{Rank: rank, Ranks: 3, Attempt: "job7.0", Split: split}))
		check(store.Close())
	}

	step, err := repo.Latest(ctx)
	check(err)
	for rank := range 2 {
		store, err := swap.Open(dir, swap.Options{Temporary: true})
		check(err)
		check(repo.Restore(ctx, step, store, checkpoint.RestoreOptions{Rank: rank, Ranks: 2}))
		start, end := checkpoint.Rows(split["w"], rank, 2)
		share := make([]float32, end-start)
		_, err = store.Get(ctx, "w", pinmem.Bytes(share))
		check(err)
		fmt.Println("step", step, "rank", rank, share)
		check(store.Close())
	}
	// Output:
	// step 100 rank 0 [1 2 3]
	// step 100 rank 1 [4 5]
}
