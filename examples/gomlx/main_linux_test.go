package main

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nvmeaio/nvmeaio/optim"
	"github.com/nvmeaio/nvmeaio/swap"
)

const license = "../../LICENSE"

// A transcript is what a run prints.
type transcript struct {
	losses   []float64 // of each step
	textLoss float64
	hash     string
}

func train(t *testing.T, o options) (r transcript) {
	t.Helper()
	var out strings.Builder
	o.text = license
	if err := run(t.Context(), o, &out); err != nil {
		t.Fatal(err)
	}
	lines := strings.SplitAfter(out.String(), "\n")
	steps, summary := lines[:len(lines)-3], strings.Join(lines[len(lines)-3:], "")
	r.losses = make([]float64, len(steps))
	_, err := fmt.Sscanf(summary, "whole text loss %g\nweights sha256 %s\n", &r.textLoss, &r.hash)
	for i, line := range steps {
		_, lineErr := fmt.Sscanf(line, "step %d loss %g\n", new(int), &r.losses[i])
		err = errors.Join(err, lineErr)
	}
	if err != nil {
		t.Fatalf("%v in:\n%s", err, &out)
	}
	return r
}

func TestLossFallsAsWithGoMLXsAdamW(t *testing.T) {
	const steps = 2 * warmupSteps
	start := train(t, options{seed: 1})
	got, want := train(t, options{seed: 1, steps: steps}), train(t, options{seed: 1, steps: steps, inMemory: true})
	if len(got.losses) != steps || len(want.losses) != steps {
		t.Fatalf("%d and %d steps; want %d", len(got.losses), len(want.losses), steps)
	}
	if !(got.textLoss < 0.75*start.textLoss) {
		t.Errorf("the loss went from %v to %v", start.textLoss, got.textLoss)
	}
	ours, theirs := slices.Concat(got.losses, []float64{got.textLoss}), slices.Concat(want.losses, []float64{want.textLoss})
	for i := range ours {
		if !(math.Abs(ours[i]/theirs[i]-1) <= 1e-5) {
			t.Errorf("after %d steps the loss is %v, and %v with GoMLX's AdamW", i, ours[i], theirs[i])
		}
	}
}

func TestResumeGivesTheSameBits(t *testing.T) {
	const query = "layer_0/attn/MultiHeadAttention/query/dense/weights"
	for name, c := range map[string]struct {
		options
		stored [3]swap.DType // the parameter, its master copy and a moment
	}{
		"F32":       {options{}, [3]swap.DType{swap.F32, "", swap.F32}},
		"master":    {options{bf16: true, moments: optim.BF16}, [3]swap.DType{swap.BF16, swap.F32, swap.BF16}},
		"no master": {options{noMaster: true, moments: optim.Bits8}, [3]swap.DType{swap.BF16, "", swap.U8}},
	} {
		t.Run(name, func(t *testing.T) {
			o := c.options
			o.steps = 6
			want := train(t, o)
			o.steps, o.store = 3, filepath.Join(t.TempDir(), "run.swap")
			first := train(t, o)
			o.steps = 6
			got := train(t, o)
			if got.hash != want.hash || first.hash == want.hash || !slices.Equal(slices.Concat(first.losses, got.losses), want.losses) {
				t.Errorf("two runs gave\n%v\n%v\nand one run\n%v", first, got, want)
			}

			store, err := swap.Open(o.store, swap.Options{ReadOnly: true})
			if err != nil {
				t.Fatal(err)
			}
			defer store.Close()
			for i, name := range []string{query, query + "/master", query + "/exp_avg"} {
				if info, err := store.Stat(name); info.DType != c.stored[i] {
					t.Errorf("%s is %q (%v); want %q", name, info.DType, err, c.stored[i])
				}
			}
		})
	}
}

func TestRefusals(t *testing.T) {
	dir := t.TempDir()
	ours, foreign, short := filepath.Join(dir, "ours.swap"), filepath.Join(dir, "foreign.swap"), filepath.Join(dir, "short.txt")
	train(t, options{store: ours})
	store, err := swap.Open(foreign, swap.Options{})
	if err != nil {
		t.Fatal(err)
	}
	err = errors.Join(store.SetMetadata("step", "1"), store.Commit(t.Context()), store.Close(), os.WriteFile(short, []byte("a text"), 0o600))
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		options
		want string
	}{
		{options{text: license, steps: -1}, "--steps is -1"},
		{options{text: license, inMemory: true, noMaster: true}, "--in-memory cannot go with"},
		{options{text: filepath.Join(dir, "absent")}, "no such file"},
		{options{text: short}, "too short"},
		{options{text: license, store: foreign}, "another program"},
		{options{text: license, store: ours, seed: 2}, `not "seed 2,`},
		{options{text: license, store: ours, noMaster: true}, `not "seed 0, BF16 weights`},
		{options{text: "main.go", store: ours}, "the store holds the run"},
	} {
		var out strings.Builder
		if err := run(t.Context(), c.options, &out); err == nil || !strings.Contains(err.Error(), c.want) || out.Len() > 0 {
			t.Errorf("%+v: got %v and the output %q; want an error with %q", c.options, err, &out, c.want)
		}
	}
}
