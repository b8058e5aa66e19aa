package swap_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/nvmeaio/nvmeaio/pinmem"
	"github.com/nvmeaio/nvmeaio/swap"
)

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	dir, err := os.MkdirTemp("", "example")
	must(err)
	defer func() { must(os.RemoveAll(dir)) }()
	ctx, path := context.Background(), filepath.Join(dir, "model.swap")

	store, err := swap.Open(path, swap.Options{})
	must(err)
	info := swap.Info{Name: "bias", DType: swap.F32, Shape: []int64{3}}
	must(store.Put(ctx, swap.Tensor{Info: info, Data: pinmem.Bytes([]float32{1, 2, 3})}))
	must(store.SetMetadata("step", "1"))
	must(store.Commit(ctx))

	// This change is never committed, so it is lost as it would be in a crash.
	must(store.Put(ctx, swap.Tensor{Info: info, Data: pinmem.Bytes([]float32{7, 8, 9})}))
	fmt.Println(store.Close() != nil)

	store, err = swap.Open(path, swap.Options{ReadOnly: true})
	must(err)
	defer store.Close()
	bias := make([]float32, 3)
	_, err = store.Get(ctx, "bias", pinmem.Bytes(bias))
	must(err)
	fmt.Println(bias, store.Metadata(), store.Check(ctx, nil))
	// Output:
	// true
	// [1 2 3] map[step:1] <nil>
}

func ExampleStore_CommitAs() {
	ctx := context.Background()
	folder, err := os.MkdirTemp("", "example")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = os.RemoveAll(folder) }()
	path := filepath.Join(folder, "model.swap")
	store, err := swap.Open(path, swap.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	for _, step := range []string{"1", "2"} {
		if err := errors.Join(store.SetMetadata("step", step), store.CommitAs(ctx, "step-"+step)); err != nil {
			log.Fatal(err)
		}
	}

	// This works from another process too.
	view, err := swap.OpenSnapshot(path, "step-2", swap.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer view.Close()
	if err := errors.Join(store.Revert(ctx, "step-1"), store.DeleteSnapshot(ctx, "step-2")); err != nil {
		log.Fatal(err)
	}
	fmt.Println("store:", store.Metadata()["step"], "view:", view.Metadata()["step"])
	// Output: store: 1 view: 2
}
