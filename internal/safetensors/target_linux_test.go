package safetensors

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
)

// tree returns the contents of all the files below dir.
func tree(t *testing.T, dir string) files {
	t.Helper()
	all := make(files)
	check(t, fs.WalkDir(os.DirFS(dir), ".", func(path string, d fs.DirEntry, err error) error {
		if err == nil && !d.IsDir() {
			data, _ := os.ReadFile(dir + "/" + path) // a broken link has none
			all[path] = string(data)
		}
		return err
	}))
	return all
}

func namesIn(t *testing.T, dir string) string {
	t.Helper()
	return strings.Join(slices.Sorted(maps.Keys(tree(t, dir))), " ")
}

func TestTargetsThatWouldKeepOldWeightsAreRefused(t *testing.T) {
	variantShards := sharded("model.safetensors.index.fp16.json", "old%d.safetensors", "a", "b")
	for name, c := range map[string]struct {
		files     files
		path      string
		shardSize int64
		want      string
	}{
		"adapter":             {files{"adapter_model.safetensors": shard("l")}, ".", 0, `"adapter_model.safetensors" would still be loaded`},
		"adapter on a model":  {files{defaultName: shard("a"), "adapter_model.bin": "", adapterConfigName: "{}"}, ".", 0, `"adapter_model.bin" would still be applied`},
		"component":           {files{component: shard("d")}, ".", 1, `--like "."`},
		"config of diffusers": {files{configName: diffusersConfig}, ".", 0, `looks for "` + component},
		"Mistral's own names": {files{"consolidated.safetensors": shard("c"), "params.json": ""}, ".", 0, `"consolidated.safetensors" would still`},
		"pipeline":            {files{pipelineName: "{}", "vae/" + component: shard("d")}, ".", 0, `"./vae/"`},
		"config names a file": {files{configName: `{"transformers_weights":"w.safetensors"}`}, ".", 0, `says to load "w.safetensors"`},
		"index behind a file": {files{defaultName: shard("s")}, modelIndex, 0, `"./model.safetensors" would still be loaded`},
		"unknown index name":  {variantShards, "model.fp16.safetensors", 1, "index.fp16.json\" would still be loaded"},
		"older index name": {
			sharded("diffusion_pytorch_model.safetensors.fp16.index.json", "old%d.safetensors", "a"), "diffusion_pytorch_model.fp16.safetensors", 0, "would still be loaded",
		},
		"one shard":               {twoShards(), "model-00001-of-00002.safetensors", 0, `export to "./` + modelIndex},
		"one shard as shards":     {twoShards(), "model-00001-of-00002.safetensors", 1, "is a shard"},
		"one missing shard":       {files{modelIndex: twoShards()[modelIndex]}, "model-00001-of-00002.safetensors", 0, "is a shard"},
		"one shard of any name":   {variantShards, "old2.safetensors", 0, "is a shard"},
		"one shard with no index": {files{"m-1-of-2.safetensors": shard("a")}, "m-1-of-2.safetensors", 0, "one shard of 2"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Chdir(t.TempDir())
			fill(t, ".", c.files)
			err := output(c.path, c.shardSize, 'n').Write()
			if wantError(t, err, c.want); !errors.Is(err, fs.ErrExist) || !maps.Equal(tree(t, "."), c.files) {
				t.Errorf("got %v, and %s", err, namesIn(t, "."))
			}
		})
	}
}

func TestTargetsThatAreReplacedWhole(t *testing.T) {
	componentShards := sharded(componentIndex, "diffusion_pytorch_model-%05d-of-00002.safetensors", "a", "b")
	for name, c := range map[string]struct {
		files          files
		path, variant  string
		shardSize      int64
		want, warnings string
	}{
		"file over shards":  {files: componentShards, path: component, want: component, warnings: "replaced " + componentIndex},
		"and a stale file":  {files: with(componentShards, files{component: shard("s")}), path: component, want: component, warnings: "replaced " + componentIndex},
		"other numbering":   {files: sharded(modelIndex, "model_%d_of_2.safetensors", "a", "b"), path: ".", want: defaultName},
		"index of one file": {files: files{modelIndex: weights(`"x":"model.safetensors"`), defaultName: shard("x")}, path: defaultName, want: defaultName, warnings: "replaced " + modelIndex},
		"beside other copies": {
			files: files{"model.fp16.safetensors": shard("h"), "pytorch_model.bin": ""}, path: ".",
			want: "model.fp16.safetensors model.safetensors pytorch_model.bin", warnings: "stale model.fp16.safetensors pytorch_model.bin",
		},
		"beside Mistral's": {
			files: files{defaultName: shard("a"), "consolidated.safetensors": shard("a"), "params.json": ""}, path: ".",
			want: "consolidated.safetensors model.safetensors params.json", warnings: "stale consolidated.safetensors",
		},
		"config of the wrong kind": {files: files{defaultName: shard("a"), configName: diffusersConfig}, path: ".", want: "config.json " + defaultName},
		"variant in a folder":      {path: "a/b/out", variant: "fp16", want: "a/b/out/model.fp16.safetensors"},
		"variant in shards":        {path: ".", variant: "fp16", shardSize: 3, want: "model.fp16-00001-of-00001.safetensors model.safetensors.index.fp16.json"},
		"variant of a file":        {path: "a/b/x.safetensors", variant: "fp16", want: "a/b/x.fp16.safetensors"},
		"variant named twice":      {path: "x.fp16.safetensors", variant: "fp16", shardSize: 3, want: "x.fp16-00001-of-00001.safetensors x.safetensors.index.fp16.json"},
		"index of a variant":       {path: "model.safetensors.index.fp16.json", want: "model.fp16-00001-of-00001.safetensors model.safetensors.index.fp16.json"},
		"a dot is no variant":      {path: "model.fp16.safetensors", shardSize: 3, want: "model.fp16-00001-of-00001.safetensors model.fp16.safetensors.index.json"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Chdir(t.TempDir())
			fill(t, ".", c.files)
			o := output(c.path, c.shardSize, 'n')
			o.Variant = c.variant
			check(t, o.Write())
			dir, _ := splitPath(strings.Fields(c.want)[0])
			if got := namesIn(t, "."); got != c.want || contents(t, dir) != "nnn" {
				t.Errorf("got %q in %s", contents(t, dir), got)
			}
			if got := brief(t, o.Warnings); got != c.warnings {
				t.Errorf("warnings %q, want %q", got, c.warnings)
			}
		})
	}
}

func TestShardByShardKeepsTheIndexTrue(t *testing.T) {
	t.Chdir(t.TempDir())
	check(t, output(".", 1, 'o').Write())
	o := output("model-00002-of-00003.safetensors", 0, 'n')
	o.ShardByShard = true
	wantError(t, o.Write(), "is a shard")
	o.Tensors = o.Tensors[1:2]
	if check(t, o.Write()); contents(t, ".") != "ono" {
		t.Errorf("got %q", contents(t, "."))
	}
}

func TestFailedWriteRemovesTheFoldersThatItMade(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, path := range []string{"a/b/c/", "a/b/x.safetensors"} {
		o := output(path, 0, 'n')
		o.WriteFile = func(string, Layout) error { return syscall.ENOSPC }
		if err := o.Write(); !errors.Is(err, syscall.ENOSPC) || len(listing(t, ".")) > 0 {
			t.Errorf("%s: got %v, and %v", path, err, listing(t, "."))
		}
	}
}

func TestCompanionsShareTheShardOfTheirWeight(t *testing.T) {
	var tensors []Entry
	for name := range strings.FieldsSeq("k l.weight l.weight-x l.weight.absmax l.weight.quant_state.nf4 l.weight_scale m.bias m.bias.x n.weight.x weight weight.a") {
		tensors = append(tensors, Entry{Name: name, DType: "U8", Size: 1})
	}
	layouts, err := Plan(tensors, nil, 1)
	check(t, err)
	var got []int
	for _, l := range layouts {
		got = append(got, len(l.Order))
	}
	if want := []int{1, 4, 1, 1, 1, 1, 2}; !slices.Equal(got, want) {
		t.Errorf("shards of %v tensors, want %v", got, want)
	}
}
