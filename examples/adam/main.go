// Adam trains a neural network whose weights, gradients and optimizer
// state live on disk, in a fraction of the memory that they would take.
//
//	go run ./examples/adam --params 50M --budget 32M --steps 10 --store adam.swap
//
// Each step is committed, so the same command goes on after a kill. The output
// ends with a hash of the weights, which does not depend on kills or the budget:
// --in-memory, which uses no store, gives the same one.
//
// A last note on standard error says where the time went. With --metrics 9464,
// Prometheus can read the same figures at http://127.0.0.1:9464/metrics.
//
// With --moments 8bit and --no-master, the state takes a third of the space.
//
// With a --store on each of several drives, it runs at their combined speed.
//
// The last steps stay as the snapshots step-N. While it trains, try:
//
//	aioswap snapshot ls adam.swap
//	aioswap export adam.swap out.safetensors --snapshot step-8
//
// To go back after a loss spike, stop it, run this and start it again:
//
//	aioswap snapshot revert adam.swap step-8
//
// Start reading at the training step in offloaded.go.
package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"math"
	"os"
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/nvmeaio/nvmeaio/internal/size"
	"github.com/nvmeaio/nvmeaio/optim"
	"github.com/nvmeaio/nvmeaio/swap"
)

const (
	maxGradBlocks = 64 // more blocks at a time are no faster
	defaultBudget = 8 << 20
	maxParams     = 10_000_000_000 // a row of the widest layer still fits in a block
)

type options struct {
	params, budget     int64 // budget is negative unless it was given
	steps, keep        int
	stores             []string // one file on each drive
	config             string
	metrics            string // the address to serve them on, or ""
	moments            optim.Precision
	inMemory, noMaster bool
	logger             *slog.Logger // nil without --verbose
}

var momentTypes = []swap.DType{optim.F32: swap.F32, optim.BF16: swap.BF16, optim.Bits8: swap.U8}

func (o options) weightType() swap.DType {
	if o.noMaster {
		return swap.BF16
	}
	return swap.F32
}

// bytesPerWeight counts the weight, its gradient and two moments.
func (o options) bytesPerWeight() int64 {
	return int64(o.weightType().Bits()+32+2*momentTypes[o.moments].Bits()) / 8
}

// checkBudget wants room in a third of the budget for the optimizer's smallest
// tile, which has 64 KiB of the narrowest tensor. That is at least a block.
func (o options) checkBudget() error {
	tileLen := 64 << 10 * 8 / min(o.weightType().Bits(), momentTypes[o.moments].Bits())
	if least := 3 * int64(tileLen) * o.bytesPerWeight(); o.budget < least {
		return fmt.Errorf("a budget of %d bytes is too small for %s weights and %v moments; the least is %dK", o.budget, o.weightType(), o.moments, least>>10)
	}
	return nil
}

// A trainer holds the weights and the optimizer state of a network.
type trainer interface {
	// train takes step number step, from 1, and returns the loss before it.
	train(ctx context.Context, step int) (loss float64, err error)
	writeWeights(ctx context.Context, w io.Writer) error
}

func main() {
	o := options{params: 2_000_000, budget: -1}
	flag.Func("params", "train about `N` weights, as in 1000000, 1e6 or 5M (default 2M)", func(s string) (err error) {
		o.params, err = parseParams(s)
		return err
	})
	flag.Func("budget", "use at most `SIZE` of memory for tensors, as in 512M or 1.5G (default 8M, or the config's)", func(s string) (err error) {
		o.budget, err = size.Parse(s)
		return err
	})
	flag.TextVar(&o.moments, "moments", optim.F32, "keep Adam's moments as `TYPE`: f32, bf16 or 8bit; a resume converts them")
	flag.BoolVar(&o.noMaster, "no-master", false, "keep the weights as BF16 without an F32 copy, and round them stochastically")
	flag.IntVar(&o.steps, "steps", 20, "train until `N` steps are done, those of earlier runs included")
	flag.IntVar(&o.keep, "keep", 3, "keep the last `N` steps as snapshots, each of which takes the size of the state on disk")
	pathFlag("store", "keep the state in the file `PATH`, and resume from it; repeat it for several drives (default a temporary store)",
		func(path string) { o.stores = append(o.stores, path) })
	pathFlag("config", "take the stores, budgets and I/O settings from a DeepSpeed config `FILE`", func(path string) { o.config = path })
	flag.Func("metrics", "serve metrics for Prometheus on `[HOST:]PORT`; the default host is 127.0.0.1, and port 0 picks a free one", func(s string) (err error) {
		o.metrics, err = parseAddress(s)
		return err
	})
	flag.BoolVar(&o.inMemory, "in-memory", false, "keep the state in memory, for comparison")
	verbose := flag.Bool("verbose", false, "log fallbacks and retries, such as buffered I/O")
	flag.Parse()
	if *verbose {
		o.logger = slog.Default()
	}

	if err := run(context.Background(), o); err != nil {
		note("%v", err)
		os.Exit(1)
	}
}

// pathFlag refuses the empty name that an unset shell variable gives.
func pathFlag(name, usage string, set func(path string)) {
	flag.Func(name, usage, func(s string) error {
		if set(s); s == "" {
			return errors.New("the name is empty")
		}
		return nil
	})
}

func run(ctx context.Context, o options) error {
	switch {
	case flag.NArg() > 0:
		return fmt.Errorf("unexpected argument %q; see --help", flag.Arg(0))
	case o.steps < 0:
		return fmt.Errorf("--steps is %d; want 0 or more", o.steps)
	case o.keep < 0:
		return fmt.Errorf("--keep is %d; want 0 or more", o.keep)
	case o.inMemory && (o.stores != nil || o.config != ""):
		return errors.New("--in-memory saves nothing, so it cannot go with --store or --config")
	case o.inMemory && (o.moments != optim.F32 || o.noMaster):
		return errors.New("--in-memory keeps all state as F32, so it cannot go with --no-master or other --moments")
	case o.inMemory && o.metrics != "":
		return errors.New("--in-memory has no store to measure, so it cannot go with --metrics")
	case o.budget >= 0 && o.checkBudget() != nil:
		return o.checkBudget()
	}
	net := newNetwork(o.params)
	note("%d weights in %d layers; with gradients and optimizer state they take %s", net.params, layers, size.Format(o.bytesPerWeight()*net.params))
	if o.inMemory {
		if err := checkMemory(o.bytesPerWeight() * net.params); err != nil {
			return err
		}
		return trainTo(ctx, newInMemory(net), 0, o.steps)
	}

	return runOffloaded(ctx, &offloaded{options: o, net: net})
}

func runOffloaded(ctx context.Context, t *offloaded) (err error) {
	registry := prometheus.NewRegistry()
	if t.metrics != "" {
		stop, err := serveMetrics(t.metrics, registry)
		if err != nil {
			return err
		}
		defer stop()
	}
	defer func() {
		// After a failure, Close would only add that the half step was dropped.
		if closeErr := t.close(); err == nil {
			err = closeErr
		}
	}()
	if err := t.open(); err != nil {
		return err
	}
	done, err := t.resume(ctx)
	if err != nil {
		return err
	}
	note("the store is at step %d; the memory budget is %s", done, size.Format(t.budget))
	t.register(registry)
	if err = trainTo(ctx, t, done, t.steps); err == nil && t.steps > done {
		note("%v", t.split)
	}
	return err
}

func trainTo(ctx context.Context, t trainer, done, steps int) error {
	for step := done + 1; step <= steps; step++ {
		loss, err := t.train(ctx, step)
		if err != nil {
			return fmt.Errorf("step %d: %w", step, err)
		}
		fmt.Printf("step %d loss %.6g\n", step, loss)
	}
	hash := sha256.New()
	if err := t.writeWeights(ctx, hash); err != nil {
		return err
	}
	_, err := fmt.Printf("weights sha256 %x\n", hash.Sum(nil))
	return err
}

// parseParams reads a count. Unlike in a size, its units are powers of 1000.
func parseParams(s string) (int64, error) {
	s = strings.NewReplacer("K", "e3", "M", "e6", "G", "e9", "B", "e9").Replace(strings.ToUpper(s))
	n, err := strconv.ParseFloat(s, 64)
	if err != nil || n != math.Trunc(n) || n < 1 || n > maxParams {
		return 0, fmt.Errorf("want a whole number from 1 to %dB, as in 1000000, 1e6 or 5M", maxParams/1_000_000_000)
	}
	return int64(n), nil
}

func note(format string, args ...any) { fmt.Fprintf(os.Stderr, "adam: "+format+"\n", args...) }
