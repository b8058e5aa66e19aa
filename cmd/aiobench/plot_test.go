package main

import (
	"image/png"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nvmeaio/nvmeaio/bench"
)

func TestPlot(t *testing.T) {
	point := func(block, queues int, speed, rating float64) bench.Point {
		return bench.Point{
			Setting: bench.Setting{BlockSize: block, QueueDepth: 8, Parallelism: queues},
			Read:    []float64{speed * (1 << 30)}, Write: []float64{0}, Rating: rating,
		}
	}
	tuning := &bench.Tuning{Points: []bench.Point{point(4096, 1, 1, 0.3), point(4096, 2, 8, 0.5), point(1<<20, 1, 3, 0.75), point(1<<20, 2, 4, 1)}}
	tuning.Chosen = tuning.Points[2].Setting
	if c := newChart(tuning); c.cells[cell{4096, 8}].Parallelism != 2 || c.cells[cell{1 << 20, 8}].Setting != tuning.Chosen || c.top != [2]float64{3, 0} || c.speed(tuning.Points[1], 0) != 2 {
		t.Errorf("the chart is %+v", c)
	}

	read := func(name string) string {
		path := filepath.Join(t.TempDir(), name)
		if err := savePlot(path, tuning); err != nil {
			t.Fatal(err)
		}
		if savePlot(path, tuning) == nil {
			t.Error("a second plot replaced the first")
		}
		data, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		return string(data)
	}
	svg := read("a.svg")
	for label, want := range map[string]bool{"Read": true, "Write": false, "4K": true, "1M": true, "depth 8": true, "chosen": true} {
		if strings.Contains(svg, ">"+label+"<") != want {
			t.Errorf("the label %q is there: %v", label, !want)
		}
	}
	if _, err := png.Decode(strings.NewReader(read("a.PNG"))); err != nil {
		t.Error(err)
	}
}

func TestLibrariesDoNotLinkThePlot(t *testing.T) {
	out, err := exec.Command("go", "list", "-deps", "../../aio", "../../handle", "../../swap", "../../bench").Output()
	if deps := string(out); err != nil || !strings.Contains(deps, "nvmeaio/pinmem") || strings.Contains(deps, "gonum") {
		t.Errorf("%v\n%s", err, deps)
	}
}
