package main

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
)

func TestSampleFolders(t *testing.T) {
	const samples = "../../../shared/samples/folders"
	if _, err := os.Stat(samples); err != nil {
		t.Skip("there are no samples beside the repository")
	}
	dir := t.TempDir()
	noError(t, os.CopyFS(dir, os.DirFS(samples)))
	t.Chdir(dir)
	for _, c := range []struct {
		command, want string
		fails         bool
	}{
		{"import 1 variant-beside-default", `imported 4 B`, false},
		{"import 2 variant-beside-default --variant fp16", `imported 2 B`, false},
		{"import 3 variant-index-only", `^imported .* 2 tensors`, false},
		{"import 4 pipeline-root", `unet/`, true},
		{"import 4 stale-index", `index.json" hides .*/diffusion_pytorch_model.safetensors"`, false},
		{"import 5 unlisted-weights", `mtp.safetensors.*model-00002-of-00002`, false},
		{"import 6 lone-shard", `one shard of 72`, true},
		{"import 6 two-shards/model-00001-of-00002.safetensors", `only one shard of 2(?s:.*) 1 tensor`, false},
		{"import new new.safetensors", `^imported`, false},
		{"export new sharded-component/diffusion_pytorch_model.safetensors", `replaces an index.*\nexported`, false},
		{"info sharded-component", `^format(?s:.*)file +sharded-component/diffusion_pytorch_model.safetensors\n`, false},
		{"export new adapter", `"adapter_model.safetensors" would still be loaded`, true},
		{"import 7 no-format.safetensors", `^imported`, false},
		{"export 7 formatted/", `^exported`, false},
		{"info formatted", `format = pt`, false},
		{"import 8 quantized.safetensors", `^imported`, false},
		{"export 8 quantized --shard-size 12", `^exported 3`, false},
		{"info quantized", `model-00001-of-00001.safetensors`, false},
	} {
		out, err := exec.Command("aioswap", strings.Fields(c.command)...).CombinedOutput()
		if (err != nil) != c.fails || !regexp.MustCompile(c.want).Match(out) {
			t.Errorf("aioswap %s: %v\n%s", c.command, err, out)
		}
	}
}
