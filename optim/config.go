package optim

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"slices"
	"strings"
)

// An Algorithm is an update rule. The formulas are PyTorch's, and DeepSpeed's for Lion.
type Algorithm int

// The algorithms.
const (
	AdamW Algorithm = iota // decays the weights directly
	Adam                   // adds the decay to the gradient
	Lion
	Adagrad
	SGD
)

var algorithmNames = []string{"AdamW", "Adam", "Lion", "Adagrad", "SGD"}

func (a Algorithm) String() string { return nameOf("Algorithm", algorithmNames, int(a)) }

// MarshalText returns the name that String does.
func (a Algorithm) MarshalText() ([]byte, error) { return []byte(a.String()), nil }

// UnmarshalText takes the name of an algorithm, in any letter case.
func (a *Algorithm) UnmarshalText(text []byte) error {
	return parseName(a, "algorithm", algorithmNames, text)
}

// A Precision is a way to keep moments.
type Precision int

// The precisions. The two smaller ones are rounded stochastically.
const (
	F32   Precision = iota
	BF16            // half the bytes
	Bits8           // a quarter, in blocks of 256 that share a scale
)

var precisionNames = []string{"f32", "bf16", "8bit"}

// String returns "f32", "bf16" or "8bit".
func (p Precision) String() string { return nameOf("Precision", precisionNames, int(p)) }

// MarshalText returns the name that String does.
func (p Precision) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

var precisionAliases = map[string]Precision{
	"32": F32, "fp32": F32, "float32": F32, "bfloat16": BF16, "8": Bits8, "8-bit": Bits8, "bits8": Bits8, "int8": Bits8,
}

// UnmarshalText takes the name of a precision or a common spelling of it, such as
// "fp32" or "8", in any letter case.
func (p *Precision) UnmarshalText(text []byte) error {
	if alias, ok := precisionAliases[strings.ToLower(string(text))]; ok {
		*p = alias
		return nil
	}
	return parseName(p, "precision", precisionNames, text)
}

func nameOf(kind string, names []string, i int) string {
	if i < 0 || i >= len(names) {
		return fmt.Sprintf("%s(%d)", kind, i)
	}
	return names[i]
}

func parseName[T ~int](dst *T, kind string, names []string, text []byte) error {
	i := slices.IndexFunc(names, func(name string) bool { return strings.EqualFold(name, string(text)) })
	if i < 0 {
		return fmt.Errorf("unknown %s %.80q; want one of %s", kind, text, strings.Join(names, ", "))
	}
	*dst = T(i)
	return nil
}

// A Config holds the settings of an optimizer. New copies it. No store keeps
// it, so a resumed run may change every setting but the Algorithm. Accumulated
// gradients keep their scale, so change the LossScale only after a Step.
type Config struct {
	Algorithm Algorithm
	LR        float64 // the learning rate; zero leaves the weights as they are

	// Zero takes PyTorch's default, and DeepSpeed's for Lion: betas of 0.9 and
	// 0.999, and an Eps of 1e-8, or 1e-10 for Adagrad. For a beta of zero, give
	// math.SmallestNonzeroFloat64.
	Beta1, Beta2, Eps float64

	WeightDecay, Momentum float64 // zero is none; only SGD has a Momentum
	ClipNorm              float64 // of all gradients together; zero is none

	Moments Precision
	// NoMaster keeps no F32 copy of BF16 weights, and rounds them stochastically.
	// F16 weights cannot do without one.
	NoMaster bool
	Seed     uint64 // of stochastic rounding

	Budget  int64 // of pinned memory, in bytes; zero is 256 MiB
	Workers int   // zero is GOMAXPROCS

	Nesterov   bool     // for SGD with a Momentum
	Groups     []Group  // the parameters that have a rate or a decay of their own
	F32Moments []string // the parameters, such as small ones, that keep F32 moments whatever Moments is

	// Schedule, if set, returns the factor on every learning rate at a step.
	// Steps count from 1, and those that were skipped do not count.
	Schedule func(step int64) float64

	LossScale LossScale

	// SumOverRanks, if set, gets the square of this rank's gradient norm and
	// returns the sum over all ranks, as an all-reduce does. Each Step with valid
	// arguments calls it once. It must pass a NaN or an infinity on, so that all
	// ranks skip the same steps.
	SumOverRanks func(ctx context.Context, square float64) (float64, error)

	// ImportedSteps, if positive, lets New take over moments that came from
	// elsewhere, such as PyTorch, and says how many steps they have seen. Without
	// it, New refuses moments that no optimizer of this package has made. It has no
	// effect on the parameters of an optimizer that has taken or imported a step.
	ImportedSteps int64
}

// A Group gives some parameters a rate and a decay of their own. It is plain data.
type Group struct {
	Params      []string
	LR          float64 // zero takes the Config's
	WeightDecay float64 // zero is none, whatever the Config has
}

// LossScale sets the factor by which the trainer multiplies its loss, so that F16
// gradients do not underflow. Step divides the gradients by it. The zero
// LossScale is a constant 1. It is plain data.
type LossScale struct {
	// Initial is the scale of the first step. Zero is 1, or 65536 if Dynamic is set.
	Initial float64

	// Dynamic halves the scale when gradients overflow, and doubles it after Window
	// steps without that, as DeepSpeed does. The fields below apply only to it.
	Dynamic bool
	Window  int64   // zero is 1000
	Min     float64 // an overflow at this scale is ErrOverflow; zero is 1

	// Hysteresis is the number of overflows that it takes to halve the scale. Zero
	// is 2. The count starts anew when the scale doubles or, with Consecutive, at
	// each step without an overflow.
	Hysteresis  int64
	Consecutive bool
}

const (
	defaultBudget = 256 << 20
	maxWorkers    = 1024
	leastNormal   = 0x1p-126 // of float32
)

// withDefaults returns c with its zeros filled in, or why it is invalid.
func (c Config) withDefaults() (Config, error) {
	c.Beta1, c.Beta2 = cmp.Or(c.Beta1, 0.9), cmp.Or(c.Beta2, 0.999)
	if c.Algorithm == Adagrad {
		c.Eps = cmp.Or(c.Eps, 1e-10)
	}
	c.Eps = cmp.Or(c.Eps, 1e-8)
	c.Budget, c.Workers = cmp.Or(c.Budget, defaultBudget), cmp.Or(c.Workers, min(runtime.GOMAXPROCS(0), maxWorkers))

	s := &c.LossScale
	if s.Dynamic {
		s.Initial, s.Min = cmp.Or(s.Initial, 1<<16), cmp.Or(s.Min, 1)
		s.Window, s.Hysteresis = cmp.Or(s.Window, 1000), cmp.Or(s.Hysteresis, 2)
	}
	s.Initial = cmp.Or(s.Initial, 1)
	return c, cmp.Or(c.check(), s.check())
}

func (c *Config) check() error {
	switch {
	case c.Algorithm < AdamW || c.Algorithm > SGD:
		return fmt.Errorf("unknown %v", c.Algorithm)
	case c.Moments < F32 || c.Moments > Bits8:
		return fmt.Errorf("Config.Moments is the unknown %v", c.Moments)
	case c.Momentum != 0 && c.Algorithm != SGD:
		return fmt.Errorf("Config.Momentum is %v, but only SGD has one, and not %v", c.Momentum, c.Algorithm)
	case c.Nesterov && c.Momentum == 0:
		return errors.New("Config.Nesterov needs SGD with a Momentum")
	}
	err := cmp.Or(
		checkAmount("Config.LR", c.LR), checkAmount("Config.WeightDecay", c.WeightDecay),
		checkFraction("Config.Beta1", c.Beta1), checkFraction("Config.Beta2", c.Beta2), checkFraction("Config.Momentum", c.Momentum),
		checkRange("Config.Eps", c.Eps, leastNormal, math.MaxFloat32),
		checkRange("Config.ClipNorm", c.ClipNorm, 0, math.Inf(1)),
		checkRange("Config.Budget", c.Budget, 0, math.MaxInt64),
		checkRange("Config.Workers", c.Workers, 0, maxWorkers),
		checkRange("Config.ImportedSteps", c.ImportedSteps, 0, math.MaxInt64/2),
	)
	for i, g := range c.Groups {
		name := fmt.Sprintf("Config.Groups[%d].", i)
		err = cmp.Or(err, checkAmount(name+"LR", g.LR), checkAmount(name+"WeightDecay", g.WeightDecay))
	}
	return err
}

func (s *LossScale) check() error {
	err := checkRange("LossScale.Initial", s.Initial, leastScale, mostScale)
	if !s.Dynamic {
		if *s != (LossScale{Initial: s.Initial}) {
			return errors.New("LossScale has a Window, Min, Hysteresis or Consecutive, but is not Dynamic")
		}
		return err
	}
	return cmp.Or(err,
		checkRange("LossScale.Min", s.Min, leastScale, s.Initial),
		checkRange("LossScale.Window", s.Window, 0, math.MaxInt64),
		checkRange("LossScale.Hysteresis", s.Hysteresis, 0, math.MaxInt64),
	)
}

// checkRange also refuses a NaN.
func checkRange[T int | int64 | float64](name string, value, least, most T) error {
	if least <= value && value <= most {
		return nil
	}
	return fmt.Errorf("%s is %v; want %v to %v", name, value, least, most)
}

func checkAmount(name string, value float64) error {
	if 0 <= value && value <= math.MaxFloat32 {
		return nil
	}
	return fmt.Errorf("%s is %v; want a finite number that is not negative", name, value)
}

func checkFraction(name string, value float64) error {
	if 0 <= value && value < 1 {
		return nil
	}
	return fmt.Errorf("%s is %v; want at least 0 and less than 1", name, value)
}
