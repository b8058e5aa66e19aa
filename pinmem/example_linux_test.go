package pinmem_test

import (
	"context"
	"fmt"
	"log"

	"github.com/nvmeaio/nvmeaio/pinmem"
)

func ExampleAlloc() {
	buf, err := pinmem.Alloc(4 << 20)
	if err != nil {
		log.Fatal(err)
	}
	weights := pinmem.View[float32](buf.Bytes())
	weights[0] = 0.5
	fmt.Println(len(weights), pinmem.IsPinned(buf.Bytes()[100:200]))
	fmt.Println(buf.Free())
	// Output:
	// 1048576 true
	// <nil>
}

func ExamplePool() {
	pool := pinmem.NewPool(8 << 20)
	buf, err := pool.Get(context.Background(), 1<<20) // waits if 8 MiB are lent out
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(len(buf.Bytes()))
	fmt.Println(buf.Free(), pool.Close())
	// Output:
	// 1048576
	// <nil> <nil>
}
