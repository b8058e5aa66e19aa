package optim_test

import (
	"fmt"
	"testing"

	"github.com/nvmeaio/nvmeaio/optim"
	"github.com/nvmeaio/nvmeaio/swap"
)

// BenchmarkStep is for profiles. The speed targets are rows of aiobench compare.
func BenchmarkStep(b *testing.B) {
	const elements = 10_000 * 4096
	for _, c := range []optim.Config{{}, {Moments: optim.Bits8}, {Moments: optim.Bits8, NoMaster: true}} {
		for _, count := range []int64{8, 10_000} {
			b.Run(fmt.Sprintf("moments=%v/no-master=%v/params=%d", c.Moments, c.NoMaster, count), func(b *testing.B) {
				dtype := swap.F32
				if c.LR = 1e-3; c.NoMaster {
					dtype = swap.BF16
				}
				var params []swap.Info
				for i := range count {
					params = append(params, info(fmt.Sprintf("layers.%d.weight", i), dtype, elements/count))
				}
				m := newModel(b, params...)
				o, grads, out := m.optimizer(c), m.tensors(1, swap.BF16), m.tensors(0, swap.BF16)
				m.step(o, grads, out)
				for b.Loop() {
					m.step(o, grads, out)
				}
				b.ReportMetric(elements*float64(b.N)/1e6/b.Elapsed().Seconds(), "Mparam/s")
			})
		}
	}
}
