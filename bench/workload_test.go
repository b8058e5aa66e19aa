package bench

import (
	"testing"

	"pgregory.net/rapid"
)

func TestWalksCoverTheFileOnce(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := workload{size: rapid.Int64Range(1, 3000).Draw(t, "size"), block: 8, random: rapid.Bool().Draw(t, "random")}
		window := rapid.Int64Range(w.block, 200).Draw(t, "window")
		if percent := rapid.IntRange(0, 99).Draw(t, "percent"); percent > 0 && !w.mix(percent) {
			return
		}
		visit := func(k walk) (pieces map[int64]piece, bytes, reads int64) {
			pieces = map[int64]piece{}
			for batch := range k.batches(window) {
				var end int64
				for _, p := range batch {
					if _, twice := pieces[p.off]; twice || p.at < end || p.at+p.n > window || p.off%w.block != 0 || p.off+p.n > w.size {
						t.Fatalf("%+v repeats, overlaps or is out of range", p)
					}
					if pieces[p.off], bytes, end = p, bytes+p.n, p.at+p.n; !p.write {
						reads++
					}
				}
			}
			return pieces, bytes, reads
		}
		first, bytes, reads := visit(w.writes())
		second, _, readBack := visit(w.readBack())
		if bytes != w.size || reads != w.readOnly || readBack != w.blocks()-reads {
			t.Fatalf("%d bytes, with %d blocks read and %d read back", bytes, reads, readBack)
		}
		for off := range second {
			if !first[off].write {
				t.Fatalf("the block at %d is read back but was not written", off)
			}
		}
	})
}

func TestRandomWalkScatters(t *testing.T) {
	const n = 3 * maxBatch
	var near, batches int
	var last int64
	for batch := range (workload{size: n, block: 1, random: true}).writes().batches(n) {
		batches++
		for _, p := range batch {
			if max(p.off-last, last-p.off) < n/100 {
				near++
			}
			last = p.off
		}
	}
	if near > n/20 || batches != 3 {
		t.Errorf("%d of %d blocks lie near the one before, in %d batches; want about 2%% in 3", near, n, batches)
	}
}
