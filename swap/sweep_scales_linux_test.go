package swap_test

import (
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/nvmeaio/nvmeaio/pinmem"
	"github.com/nvmeaio/nvmeaio/swap"
)

func TestScalesNeedNoMoreThanTheSmallestTile(t *testing.T) {
	const elements, tile = 5<<20 + 77, 64 << 10 // two chunks of scales and a ragged one
	w := newWorkbench(t, swap.Options{})
	groups := []swap.Group{
		{Update: []string{w.add("a", swap.U8, elements)}, Scales: w.add("a.scales", swap.F64, blocksOf(elements, 256)), BlockLen: 256},
		{Read: []string{w.add("b", swap.U8, tile)}, Scales: w.addZeros("b.scales", swap.F32, tile/256), BlockLen: 256},
	}
	base := pinmem.ReadStats().Bytes
	for seed, opts := range []swap.SweepOptions{{Budget: tile}, {Budget: tile, Workers: 64, TileSize: 1}} {
		w.checkedSweep(groups, opts, uint64(seed))
		w.withinBudget(base, tile)
	}
	w.verify()
	w.fails(w.Sweep(t.Context(), groups, swap.SweepOptions{Budget: tile - 1}, increment), swap.ErrBudget)
}

func TestOneBlockMayCoverAGroup(t *testing.T) {
	w := newWorkbench(t, swap.Options{})
	for _, blockLen := range []int{200_001, math.MaxInt} {
		groups := []swap.Group{{Update: []string{w.add("a", swap.U8, 200_001)}, Scales: w.add("scale", swap.F32, 1), BlockLen: blockLen}}
		w.ok(w.Sweep(t.Context(), groups, swap.SweepOptions{TileSize: 1}, func(tile swap.Tile) error {
			if tile.Len != 200_001 || len(tile.Scales) != 4 {
				return fmt.Errorf("a tile has %d elements and %d bytes of scales", tile.Len, len(tile.Scales))
			}
			return nil
		}))
		w.verify()
	}
}

func TestScalesThatDoNotFitAreRefused(t *testing.T) {
	w := newWorkbench(t, swap.Options{})
	a, empty := []string{w.add("a", swap.U8, 1000)}, []string{w.add("empty", swap.U8, 0)}
	for _, size := range []int{0, 3, 12, 16, 17} {
		w.add(fmt.Sprint(size), swap.U8, size)
	}
	w.ok(w.Commit(t.Context()))
	for _, c := range []struct {
		group swap.Group
		want  string
	}{
		{swap.Group{Update: a, Scales: "16"}, "BlockLen of 0"},
		{swap.Group{Update: a, BlockLen: -1}, "BlockLen of -1"},
		{swap.Group{Update: a, Scales: "absent", BlockLen: 256}, "no such tensor"},
		{swap.Group{Read: a, Scales: "a", BlockLen: 1}, "only once"},
		{swap.Group{Update: a, Scales: "0", BlockLen: 256}, "has 0 bytes, but the scales of group 0 need 4 entries"},
		{swap.Group{Update: a, Scales: "3", BlockLen: 256}, "has 3 bytes"},
		{swap.Group{Update: a, Scales: "12", BlockLen: 256}, "power of two"},
		{swap.Group{Update: a, Scales: "17", BlockLen: 256}, "has 17 bytes"},
		{swap.Group{Update: empty, Scales: "16", BlockLen: 256}, "need 0 entries"},
		{swap.Group{Scales: "16", BlockLen: 256}, "need 0 entries"},
	} {
		if err := w.Sweep(t.Context(), []swap.Group{c.group}, swap.SweepOptions{}, increment); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: got %v, want %q", c.group, err, c.want)
		}
	}
	if w.verify(); w.Stats().Uncommitted {
		t.Error("a refused sweep has changed the store")
	}

	view, err := w.Snapshot("")
	w.ok(err)
	w.fails(view.Sweep(t.Context(), []swap.Group{{Read: a, Scales: "16", BlockLen: 256}}, swap.SweepOptions{}, increment), swap.ErrReadOnly)
	w.ok(view.Close())
}
