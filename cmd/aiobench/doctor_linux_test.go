package main

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nvmeaio/nvmeaio/bench"
)

func TestDoctorSurvivesBrokenLibraries(t *testing.T) {
	hints, work := t.TempDir(), t.TempDir()
	for _, path := range []string{hints + "/lib/libascendcl.so", hints + "/lib/libnvshmem_host.so.3.1.7", work + "/libhccl.so"} {
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte("no library"), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	cmd := exec.Command("aiobench", "doctor", "--json")
	cmd.Dir, cmd.Env = work, append(os.Environ(), "ASCEND_HOME_PATH="+hints, "NVSHMEM_HOME="+hints, "LD_LIBRARY_PATH=.:")
	out, err := cmd.Output()
	if err != nil {
		t.Fatal(err)
	}
	var d bench.Diagnosis
	if err := json.Unmarshal(out, &d); err != nil {
		t.Fatal(err)
	}
	got := map[string]bench.Observation{}
	for _, o := range d.Devices {
		got[o.Name] = o
	}
	if !slices.Contains(got["CANN"].Paths, hints+"/lib/libascendcl.so") || got["NVSHMEM host library"].Status != "warning" ||
		got["NVSHMEM"].Version != "3.1.7" || slices.Contains(got["HCCL"].Searched, work) || len(got["HCCL"].Notes) == 0 || d.Kernel == "" {
		t.Errorf("got %s", out)
	}
	if left, err := os.ReadDir(work); len(left) != 1 {
		t.Errorf("the folder holds %v, %v", left, err)
	}
}

func TestDoctorReportsAndFailsOnAMissingFolder(t *testing.T) {
	cmd := exec.Command("aiobench", "doctor", "--folder", t.TempDir()+"/none")
	out, err := cmd.Output()
	if cmd.ProcessState.ExitCode() != 1 || !strings.Contains(string(out), "failed   folder: ") || !strings.Contains(string(out), "CUDA driver") {
		t.Errorf("got %v and\n%s", err, out)
	}
}

func TestDoctorSpendsOneLineOnAMissingVendor(t *testing.T) {
	parts := map[string][]string{
		"CANN and HCCL": {"CANN", "HCCL", "HCCL custom P2P operators"},
		"CUDA driver":   {"CUDA driver"},
		"NVSHMEM":       {"NVSHMEM host library", "NVSHMEM device library", "NVSHMEM header"},
	}
	hints := t.TempDir()
	if err := os.Mkdir(hints+"/include", 0o755); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(hints+"/include/nvshmem.h", nil, 0o644); err != nil {
		t.Fatal(err)
	}
	for _, home := range []string{"", hints} {
		t.Setenv("NVSHMEM_HOME", home)
		d, err := bench.Doctor(t.Context(), bench.DoctorOptions{Folder: hints})
		if err != nil {
			t.Fatal(err)
		}
		out, err := exec.Command("aiobench", "doctor", "--folder", hints).Output()
		if err != nil {
			t.Fatal(err)
		}
		for vendor, names := range parts {
			installed := slices.ContainsFunc(d.Devices, func(o bench.Observation) bool { return slices.Contains(names, o.Name) && len(o.Paths) > 0 })
			oneLine := regexp.MustCompile(`\n  absent   ` + vendor + `: not found.*--verbose\n(  \w|\n)`)
			if oneLine.Match(out) == installed {
				t.Errorf("%s is installed: %v, but the output is\n%s", vendor, installed, out)
			}
			for _, name := range names {
				if name != vendor && strings.Contains(string(out), "  "+name+": ") != installed {
					t.Errorf("want an entry for %s: %v, but the output is\n%s", name, installed, out)
				}
			}
		}
	}
}
