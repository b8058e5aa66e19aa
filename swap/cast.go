package swap

import (
	"io"

	"github.com/nvmeaio/nvmeaio/internal/cast"
)

// A modelCast casts the tensors of one import or export, and notes what its
// caller has to be warned of.
type modelCast struct {
	to      string                   // "" for no cast
	dtypeOf func(name string) string // of any tensor of the model, or ""
	caster  *cast.Caster

	quantized, overflowed []string
}

func newModelCast(to DType, dtypeOf func(name string) string) *modelCast {
	c := &modelCast{to: string(to), dtypeOf: dtypeOf}
	if to != "" {
		c.caster = cast.New(c.to)
	}
	return c
}

// result returns the dtype that a tensor gets.
func (c *modelCast) result(name, dtype string) string {
	switch {
	case c.to == "" || c.to == dtype:
	case cast.Quantized(name, dtype, c.dtypeOf):
		c.quantized = append(c.quantized, name)
	case cast.Width(dtype) > 0:
		return c.to
	}
	return dtype
}

// filler returns a source's fill function for the cast tensor, given one for the original.
func (c *modelCast) filler(name, from string, read func(p []byte, off int64) error) func(p []byte, off int64) error {
	return func(p []byte, off int64) error {
		defer c.noteOverflow(name)
		return c.caster.Fill(p, off, from, read)
	}
}

// writer returns a job's Copy function that writes the cast tensor to w.
func (c *modelCast) writer(name, from string, w io.Writer) func(p []byte, off int64) error {
	return func(p []byte, _ int64) error {
		defer c.noteOverflow(name)
		return c.caster.Write(w, p, from)
	}
}

func (c *modelCast) noteOverflow(name string) {
	if n := len(c.overflowed); c.caster.Overflowed && (n == 0 || c.overflowed[n-1] != name) {
		c.overflowed = append(c.overflowed, name)
	}
	c.caster.Overflowed = false
}

func (c *modelCast) report(warn func(Warning)) {
	tellOfTensors(warn, WarnNotCast, "quantized weights and their scales keep their dtype", c.quantized)
	tellOfTensors(warn, WarnOverflow, "numbers above 65504 became infinite in F16, which BF16 would avoid", c.overflowed)
}
