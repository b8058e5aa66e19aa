package swap_test

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/nvmeaio/nvmeaio/handle"
	"github.com/nvmeaio/nvmeaio/swap"
)

func ExampleOpenOptimizerStore() {
	dir, err := os.MkdirTemp("", "example")
	must(err)
	defer func() { must(os.RemoveAll(dir)) }()
	config, err := handle.ParseDeepSpeedConfig(fmt.Appendf(nil, `{
		"zero_optimization": {
			"sub_group_size": 1e6,
			"offload_optimizer": {"device": "nvme", "nvme_path": %q}
		}
	}`, dir))
	must(err)

	const rank = 0
	store, budget, err := swap.OpenOptimizerStore(config, rank, swap.Options{})
	must(err)
	ctx := context.Background()
	must(store.PutZeros(ctx, swap.Info{Name: "exp_avg", DType: swap.F32, Shape: []int64{1 << 30}}))
	must(store.Commit(ctx))
	must(store.Close())
	fmt.Println("sweep within", budget, "bytes")
	// Output: sweep within 16000000 bytes
}

func ExampleOpenParamStore() {
	config, err := handle.ParseDeepSpeedConfig([]byte(`{"zero_optimization": {"offload_param": {"device": "cpu"}}}`))
	must(err)

	store, budget, err := swap.OpenParamStore(config, 0, swap.BF16, swap.Options{})
	if errors.Is(err, swap.ErrNotOffloaded) {
		fmt.Println("the parameters stay in memory")
		return
	}
	must(err)
	fmt.Println("prefetch within", budget, "bytes")
	must(store.Close())
	// Output: the parameters stay in memory
}
