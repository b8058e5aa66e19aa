package optim_test

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/nvmeaio/nvmeaio/optim"
	"github.com/nvmeaio/nvmeaio/pinmem"
	"github.com/nvmeaio/nvmeaio/swap"
)

// These tests read the state as docs/optim.md specifies it, without the package's code.

func TestLayoutOfTheState(t *testing.T) {
	m := newModel(t, info("rows", swap.BF16, 3, 512), info("flat", swap.F32, 3, 200))
	o := m.optimizer(optim.Config{Moments: optim.Bits8, LossScale: optim.LossScale{Dynamic: true}})
	m.train(o, 1, 1)
	m.step(o, m.tensors(2, "")[:1], nil)
	must(t, o.Accumulate(t.Context(), m.tensors(3, "")[1:]))
	var got []string
	for name := range m.store.Names() {
		i := m.get(name).Info
		got = append(got, fmt.Sprintf("%s %s %v", i.Name, i.DType, i.Shape))
	}
	want := []string{
		"flat F32 [3 200]", "flat/exp_avg U8 [3 200]", "flat/exp_avg_sq U8 [3 200]", "flat/grad_sum F32 [3 200]", "flat/scales U32 [1 3 2]",
		"optim.0/counters I64 [6]", "optim.0/record U8 [58]",
		"rows BF16 [3 512]", "rows/exp_avg U8 [3 512]", "rows/exp_avg_sq U8 [3 512]", "rows/master F32 [3 512]", "rows/scales U32 [3 2 2]",
	}
	if !slices.Equal(got, want) {
		t.Errorf("the tensors are\n%q\nwant\n%q", got, want)
	}
	if got := string(m.get("optim.0/record").Data); got != `{"version":1,"algorithm":"AdamW","params":["flat","rows"]}` {
		t.Errorf("the record is %s", got)
	}
	if got := pinmem.View[int64](m.get("optim.0/counters").Data); !slices.Equal(got, []int64{2, int64(math.Float64bits(65536)), 2, 0, 1, 2}) {
		t.Errorf("the counters are %v", got)
	}
}

func floatCode(code byte, scale uint32, signed bool) float32 {
	sign := float32(1)
	if signed && code >= 128 {
		sign, code = -1, code-128
	}
	if code == 0 {
		return 0
	}
	return sign * math.Float32frombits(scale&^31+uint32(code)<<(scale&31))
}

func TestMeaningOf8BitCodes(t *testing.T) {
	for _, a := range algorithms {
		m, names := newModel(t, info("w", swap.F32, 700)), momentsOf[a]
		m.train(m.optimizer(configFor(a, optim.Bits8)), 1, 2)
		scales, codes := pinmem.View[uint32](m.get("w/scales").Data), m.get("w/"+names[len(names)-1]).Data
		want := make([][]float32, len(names))
		for i, code := range codes {
			if len(names) == 1 {
				want[0] = append(want[0], floatCode(code, scales[i/256], a != optim.Adagrad))
			} else {
				want[1] = append(want[1], floatCode(code, scales[i/256*2+1], false))
			}
		}
		for i, code := range m.get("w/" + names[0]).Data[:700*(len(names)-1)] {
			unit := math.Ldexp(1, int(math.Float32bits(want[1][i])>>24)-63)
			want[0] = append(want[0], float32(int8(code))*math.Float32frombits(scales[i/256*2])*float32(unit))
		}
		m.optimizer(configFor(a, optim.F32)) // converts exactly
		for i, name := range names {
			if !sameBits(m.values("w/"+name), want[i]) {
				t.Errorf("%v: %s is not what its codes stand for", a, name)
			}
		}
	}
}
