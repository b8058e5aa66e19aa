package cast

import (
	"bytes"
	"encoding/binary"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/nvmeaio/nvmeaio/pinmem"
)

// encode returns a small whole number in a dtype, worked out from its bits.
func encode(b []byte, dtype string, n int) []byte {
	bits := math.Float32bits(float32(n))
	switch dtype {
	case "F64":
		return binary.LittleEndian.AppendUint64(b, math.Float64bits(float64(n)))
	case "F32":
		return binary.LittleEndian.AppendUint32(b, bits)
	case "BF16":
		return binary.LittleEndian.AppendUint16(b, uint16(bits>>16))
	}
	return binary.LittleEndian.AppendUint16(b, uint16((bits>>23-127+15)<<10|bits>>13&0x3ff))
}

func TestEveryPairAcrossBlocks(t *testing.T) {
	numbers := make(map[string][]byte)
	for _, dtype := range []string{"F16", "BF16", "F32", "F64"} {
		for i := range 2*blockLen + 5 {
			numbers[dtype] = encode(numbers[dtype], dtype, 1+i%251)
		}
	}
	for from, src := range numbers {
		for to, want := range numbers {
			if from == to {
				continue
			}
			c, written, filled := New(to), new(bytes.Buffer), make([]byte, len(want))
			err := c.Write(written, src, from)
			for _, part := range [][2]int{{0, 24}, {24, len(want)}} {
				if err == nil {
					err = c.Fill(filled[part[0]:part[1]], int64(part[0]), from, func(p []byte, off int64) error {
						copy(p, src[off:])
						return nil
					})
				}
			}
			if err != nil || !bytes.Equal(written.Bytes(), want) || !bytes.Equal(filled, want) || c.Overflowed {
				t.Errorf("%s to %s is wrong: %v", from, to, err)
			}
		}
	}
}

func TestF64IsRoundedOnce(t *testing.T) {
	for _, c := range []struct {
		x          float64
		to         string
		want       uint16
		overflowed bool
	}{
		{1 + 0x1p-8, "BF16", 0x3f80, false},
		{1 + 0x1p-8 + 0x1p-40, "BF16", 0x3f81, false},
		{-(1 + 0x3p-8 - 0x1p-40), "BF16", 0xbf81, false},
		{1 + 0x1p-11 + 0x1p-40, "F16", 0x3c01, false},
		{1e-300, "BF16", 0, false},
		{1e300, "BF16", 0x7f80, false},
		{65519, "F16", 0x7bff, false},
		{-65520, "F16", 0xfc00, true},
		{1e300, "F16", 0x7c00, true},
		{math.Inf(1), "F16", 0x7c00, false},
	} {
		caster, out := New(c.to), new(bytes.Buffer)
		err := caster.Write(out, pinmem.Bytes([]float64{c.x}), "F64")
		if got := binary.LittleEndian.Uint16(out.Bytes()); err != nil || got != c.want || caster.Overflowed != c.overflowed {
			t.Errorf("%v as %s is %#x, want %#x; overflowed: %t; %v", c.x, c.to, got, c.want, caster.Overflowed, err)
		}
	}
}

func TestQuantized(t *testing.T) {
	const kept, cast = "gptq.scales:F16 ct.weight_scale:F16 int8.SCB:F32 fp8.weight:F8_E4M3 fp8.input_scale:F32 moe.up:F8_E4M3 moe.up_scale_inv:F32 " +
		"nf4.weight:F32 nf4.weight.absmax:F32 nf4.weight.quant_map:F32 torchao.weight.scale:F32",
		"gptq.qweight:I32 gptq.bias:F16 ct.weight_packed:I32 int8.weight:I8 torchao.weight:I8 moe.router:F32 " +
			"l.weight:F32 l.weight_g:F32 l.weight/exp_avg:U8 l.scales:F32 step:I64 step_size:F32 :F32"
	dtypes := make(map[string]string)
	for pair := range strings.FieldsSeq(kept + " " + cast) {
		name, dtype, _ := strings.Cut(pair, ":")
		dtypes[name] = dtype
	}
	for name, dtype := range dtypes {
		want := slices.Contains(strings.Fields(kept), name+":"+dtype)
		if got := Quantized(name, dtype, func(name string) string { return dtypes[name] }); got != want {
			t.Errorf("Quantized(%q) = %t", name, got)
		}
	}
}
