package swap

import (
	"fmt"
	"runtime"
	"testing"
)

// optimizerGroups puts the state of an optimizer with 8-bit or F32 moments, and
// returns its groups and the bytes that a sweep of them moves.
func optimizerGroups(b *testing.B, s *Store, count, elements int, bits8 bool) (groups []Group, moved int64) {
	var zeros []Info
	add := func(name string, dtype DType, elements int, moves int64) string {
		info := Info{Name: name, DType: dtype, Shape: []int64{int64(elements)}}
		zeros, moved = append(zeros, info), moved+moves*info.Size()
		return name
	}
	moments := map[bool]DType{false: F32, true: U8}[bits8]
	for i := range count {
		name := fmt.Sprintf("model.layers.%d.weight", i)
		g := Group{
			Update: []string{add(name+"/master", F32, elements, 2), add(name+"/exp_avg", moments, elements, 2), add(name+"/exp_avg_sq", moments, elements, 2)},
			Write:  []string{add(name, BF16, elements, 1)},
		}
		if bits8 {
			g.Scales, g.BlockLen = add(name+"/scales", F64, elements/256, 2), 256
		}
		groups = append(groups, g)
	}
	noError(b, s.PutZeros(b.Context(), zeros...))
	return groups, moved
}

// BenchmarkSweep has an empty function, and the same number of elements in
// 10 groups or in 10,000.
func BenchmarkSweep(b *testing.B) {
	tiled := SweepOptions{TileSize: 512 << 10, Workers: runtime.GOMAXPROCS(0)}
	for _, c := range []struct {
		name          string
		opts          SweepOptions
		bits8, commit bool
	}{
		{name: "f32"},
		{name: "f32-tiled", opts: tiled},
		{name: "bits8-tiled", opts: tiled, bits8: true},
		{name: "bits8-tiled-after-commit", opts: tiled, bits8: true, commit: true},
	} {
		for _, count := range []int{10, 10_000} {
			b.Run(fmt.Sprintf("%s/groups=%d", c.name, count), func(b *testing.B) {
				s := openReal(b, newStorePath(b), Options{})
				groups, moved := optimizerGroups(b, s, count, 4096*10_000/count, c.bits8)
				step := func() {
					noError(b, s.Sweep(b.Context(), groups, c.opts, func(Tile) error { return nil }))
					if c.commit {
						b.StopTimer()
						noError(b, s.Commit(b.Context()))
						b.StartTimer()
					}
				}
				step() // the file grows in these two
				step()
				b.SetBytes(moved)
				b.ReportAllocs()
				for b.Loop() {
					step()
				}
			})
		}
	}
}
