package optim_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/nvmeaio/nvmeaio/half"
	"github.com/nvmeaio/nvmeaio/optim"
	"github.com/nvmeaio/nvmeaio/pinmem"
	"github.com/nvmeaio/nvmeaio/swap"
)

// This moves three BF16 weights towards 1, -2 and 3, with 8-bit moments on disk.
func Example() {
	ctx := context.Background()
	store, err := swap.Open(os.TempDir(), swap.Options{Temporary: true})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	param := swap.Info{Name: "w", DType: swap.BF16, Shape: []int64{3}}
	if err := store.PutZeros(ctx, param); err != nil {
		log.Fatal(err)
	}
	opt, err := optim.New(ctx, store, []string{"w"}, optim.Config{LR: 0.1, ClipNorm: 1, Moments: optim.Bits8})
	if err != nil {
		log.Fatal(err)
	}

	narrow, weights, grad := make([]uint16, 3), make([]float32, 3), make([]float32, 3)
	grads := []swap.Tensor{{Info: swap.Info{Name: "w", DType: swap.F32, Shape: param.Shape}, Data: pinmem.Bytes(grad)}}
	out := []swap.Tensor{{Info: param, Data: pinmem.Bytes(narrow)}}
	for range 200 {
		for i, target := range []float32{1, -2, 3} {
			grad[i] = weights[i] - target
		}
		if _, err := opt.Step(ctx, grads, out); err != nil {
			log.Fatal(err)
		}
		half.FromBF16(weights, narrow)
	}
	fmt.Printf("%.1f\n", weights)
	// Output: [1.0 -2.0 3.0]
}
