package swap

import (
	"fmt"
	"testing"

	"github.com/nvmeaio/nvmeaio/internal/testenv"
)

// The speed targets are rows of aiobench compare. These are for profiles.
func BenchmarkSmallTensors(b *testing.B) {
	const size, batch, batches = 16 << 10, 4096, 16
	ctx, s := b.Context(), openReal(b, b.TempDir(), Options{Temporary: true})
	memory, tensors, groups := testenv.Pinned(b, size*batch*batches), make([]Tensor, batch*batches), make([]Group, batch*batches/4)
	for i := range tensors {
		tensors[i] = Tensor{Info: Info{Name: fmt.Sprintf("layer.%07d", i), DType: U8, Shape: []int64{size}}, Data: memory[i*size:][:size]}
		groups[i/4].Update = append(groups[i/4].Update, tensors[i].Name)
	}
	noError(b, s.Put(ctx, tensors...))
	for name, call := range map[string]func([]Tensor) error{
		"Put":      func(t []Tensor) error { return s.Put(ctx, t...) },
		"GetBatch": func(t []Tensor) error { return s.GetBatch(ctx, t) },
	} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(size * batch)
			for i := 0; b.Loop(); i++ {
				noError(b, call(tensors[i%batches*batch:][:batch]))
			}
		})
	}
	b.Run("Sweep", func(b *testing.B) {
		b.SetBytes(2 * size * batch * batches)
		for b.Loop() {
			noError(b, s.Sweep(ctx, groups, SweepOptions{}, func(Tile) error { return nil }))
		}
	})
}
