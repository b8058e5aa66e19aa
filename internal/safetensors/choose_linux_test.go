package safetensors

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/nvmeaio/nvmeaio/internal/tensor"
)

const (
	modelIndex      = "model.safetensors.index.json"
	component       = "diffusion_pytorch_model.safetensors"
	componentIndex  = component + ".index.json"
	llamaConfig     = `{"model_type": "llama"}`
	diffusersConfig = `{"_class_name": "UNet2DModel"}`
)

// sharded returns an index and its shards, with one tensor in each. The pattern takes a shard's number.
func sharded(index, pattern string, names ...string) files {
	all := make(files)
	var members []string
	for i, name := range names {
		file := fmt.Sprintf(pattern, i+1)
		all[file], members = shard(name), append(members, fmt.Sprintf("%q:%q", name, file))
	}
	all[index] = weights(strings.Join(members, ","))
	return all
}

func twoShards() files { return sharded(modelIndex, "model-%05d-of-00002.safetensors", "a", "b") }

func with(sets ...files) files {
	all := make(files)
	for _, set := range sets {
		maps.Copy(all, set)
	}
	return all
}

// brief gives each warning as its kind and its names.
func brief(t *testing.T, warnings []Warning) string {
	t.Helper()
	var list []string
	for _, w := range warnings {
		list = append(list, w.Kind+" "+strings.Join(w.Names, " "))
		for _, name := range w.Names {
			if !strings.Contains(w.Message, name) {
				t.Errorf("%q does not name %s", w.Message, name)
			}
		}
	}
	return strings.Join(list, "; ")
}

func TestChoiceAndWarnings(t *testing.T) {
	fp16 := sharded("model.safetensors.index.fp16.json", "model.fp16-%05d-of-00002.safetensors", "h", "i")
	for name, c := range map[string]struct {
		files             files
		path, variant     string
		tensors, warnings string
	}{
		"plain": {files: with(twoShards(), files{"config.json": "{", "training_args.bin": "", "optimizer.pt": "", "rng_state_0.pth": "", ".git/x.bin": ""}), tensors: "a b"},

		"default before variant": {files: with(fp16, files{defaultName: shard("a")}), tensors: "a", warnings: "left-out model.safetensors.index.fp16.json"},
		"variant on request":     {files: with(fp16, twoShards()), variant: "fp16", tensors: "h i", warnings: "left-out " + modelIndex},
		"only variant":           {files: fp16, tensors: "h i"},
		"variant beside a bin":   {files: files{"model.fp16.safetensors": shard("h"), "pytorch_model.bin": ""}, tensors: "h", warnings: "left-out pytorch_model.bin"},
		"older variant names": {
			files: sharded("diffusion_pytorch_model.safetensors.fp16.index.json", "diffusion_pytorch_model-%05d-of-00002.fp16.safetensors", "h", "i"), variant: "fp16", tensors: "h i",
		},
		"variant of any stem":  {files: files{"x.safetensors": shard("a"), "x.fp16.safetensors": shard("h")}, tensors: "a", warnings: "left-out x.fp16.safetensors"},
		"asked of any stem":    {files: files{"x.bf16.safetensors": shard("a"), "x.fp16.safetensors": shard("h")}, variant: "fp16", tensors: "h", warnings: "left-out x.bf16.safetensors"},
		"dots in a name":       {files: files{"base_1.0.safetensors": shard("a")}, tensors: "a"},
		"broken other variant": {files: files{defaultName: shard("a"), "model.safetensors.index.fp16.json": "->gone"}, tensors: "a", warnings: "left-out model.safetensors.index.fp16.json"},

		"transformers takes the file": {files: with(twoShards(), files{defaultName: shard("s")}), tensors: "s", warnings: "hidden " + modelIndex},
		"diffusers takes the index":   {files: with(sharded(componentIndex, "d%d.safetensors", "a"), files{component: shard("s")}), tensors: "a", warnings: "hidden " + component},
		"config names the library":    {files: files{component: shard("d"), defaultName: shard("m"), configName: diffusersConfig}, tensors: "d", warnings: "left-out " + defaultName},
		"config names the file": {
			files: files{"w.safetensors": shard("w"), defaultName: shard("m"), configName: `{"limit": [NaN, -Infinity], "transformers_weights": "w.safetensors"}`}, tensors: "w", warnings: "left-out " + defaultName,
		},
		"converted under its own stem": {files: files{"pytorch_model.safetensors": shard("a"), "pytorch_model.bin": "", "flax_model.msgpack": ""}, tensors: "a", warnings: "left-out flax_model.msgpack pytorch_model.bin"},
		"adapter alone":                {files: files{"adapter_model.safetensors": shard("l"), adapterConfigName: "{}", "optimizer.pt": ""}, tensors: "l"},
		"adapter without its model":    {files: files{"adapter_model.safetensors": shard("l"), configName: llamaConfig}, tensors: "l", warnings: "partial adapter_model.safetensors"},
		"part beside a config":         {files: files{"model-00001.safetensors": shard("a"), configName: llamaConfig}, tensors: "a", warnings: "partial model-00001.safetensors"},
		"adapter with an extra":        {files: files{"adapter_model.safetensors": shard("l"), adapterConfigName: "{}", "e.safetensors": shard("e")}, tensors: "l", warnings: "left-out e.safetensors"},
		"config of the wrong kind":     {files: files{defaultName: shard("a"), "e.safetensors": "", configName: diffusersConfig}, tensors: "a", warnings: "left-out e.safetensors"},
		"index of bins that are gone":  {files: files{"gptq.safetensors": shard("a"), "pytorch_model.bin.index.json": ""}, tensors: "a"},
		"Mistral's own names":          {files: files{"consolidated.safetensors": shard("a"), "params.json": "", "lora.safetensors": ""}, tensors: "a", warnings: "left-out lora.safetensors"},
		"unfinished file by name":      {files: files{defaultName: shard("a"), defaultName + ".aria2": ""}, path: defaultName, tensors: "a", warnings: "partial " + defaultName},
		"model with an adapter":        {files: files{"adapter_model.safetensors": shard("l"), defaultName: shard("a")}, tensors: "a", warnings: "left-out adapter_model.safetensors"},
		"model that is a pipeline too": {files: files{pipelineName: "{}", configName: "{}", component: shard("a"), "vae/" + component: ""}, tensors: "a", warnings: "left-out vae/" + component},
		"subfolders": {
			files: files{defaultName: shard("a"), "2_Dense/" + defaultName: "", "original/deep/x.pth": "", "loop": "->.", "original/up": "->.."}, tensors: "a",
			warnings: "left-out 2_Dense/model.safetensors original/deep/x.pth",
		},
		"files that the index leaves out": {
			files: with(twoShards(), files{modelIndex: weights(`"a":"model-00001-of-00002.safetensors"`), "mtp.safetensors": shard("m")}), tensors: "a",
			warnings: "left-out mtp.safetensors model-00002-of-00002.safetensors",
		},
		"tensors that the index leaves out": {files: files{modelIndex: weights(`"a":"sub/1.safetensors"`), "sub/1.safetensors": shard("a", "u")}, tensors: "a u", warnings: "unlisted u"},

		"one shard":               {files: twoShards(), path: "model-00002-of-00002.safetensors", tensors: "b", warnings: "partial model-00002-of-00002.safetensors"},
		"one shard of any name":   {files: sharded("x.safetensors.index.json", "layer%d.safetensors", "a", "b"), path: "layer1.safetensors", tensors: "a", warnings: "partial layer1.safetensors"},
		"one shard with no index": {files: files{"m_1_of_3.safetensors": shard("a")}, path: "m_1_of_3.safetensors", tensors: "a", warnings: "partial m_1_of_3.safetensors"},
		"one file":                {files: with(twoShards(), files{"x.safetensors": shard("x")}), path: "x.safetensors", tensors: "x"},
		"a stale index by name": {
			files: with(twoShards(), files{modelIndex: weights(`"a":"model-00001-of-00002.safetensors"`), "x.safetensors": ""}), path: modelIndex, tensors: "a",
			warnings: "left-out model-00002-of-00002.safetensors",
		},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			fill(t, dir, c.files)
			m, err := OpenFor(t.Context(), dir+"/"+c.path, c.variant, tensor.Selection{})
			check(t, err)
			if got := strings.Join(slices.Sorted(m.names), " "); got != c.tensors {
				t.Errorf("tensors %q, want %q", got, c.tensors)
			}
			if got := brief(t, m.Warnings()); got != c.warnings {
				t.Errorf("warnings %q, want %q", got, c.warnings)
			}
		})
	}
}

func TestRefusedFoldersNameAWayForward(t *testing.T) {
	for name, c := range map[string]struct {
		files    files
		variant  string
		want     string
		paths    []string
		variants []string
	}{
		"two variants": {
			files: files{"model.fp16.safetensors": shard("a"), "model.bf16.safetensors": shard("a")}, want: "no default",
			paths: []string{"model.bf16.safetensors", "model.fp16.safetensors"}, variants: []string{"bf16", "fp16"},
		},
		"missing variant": {files: files{defaultName: shard("a")}, variant: "fp16", want: `no variant "fp16"`, paths: []string{defaultName}},
		"two versions":    {files: files{"x_1.safetensors": shard("a"), "x_1.5.safetensors": shard("a")}, want: "2 models", paths: []string{"x_1.5.safetensors", "x_1.safetensors"}},
		"adapter beside a bin": {
			files: files{"adapter_model.safetensors": shard("l"), "pytorch_model.bin": ""}, want: `model is "pytorch_model.bin"`, paths: []string{"adapter_model.safetensors"},
		},
		"extra beside bin shards": {
			files: files{"head.safetensors": shard("l"), "pytorch_model-00001-of-00002.bin": ""}, want: "pytorch_model-00001-of-00002.bin", paths: []string{"head.safetensors"},
		},
		"extra in a pipeline": {
			files: files{pipelineName: "{}", "lora.safetensors": shard("l"), "unet/" + component: shard("u"), "scheduler/config.json": ""}, want: "pipeline",
			paths: []string{"unet/", "lora.safetensors"},
		},
		"unfinished download":     {files: files{"mtp.safetensors": shard("m"), defaultName + ".part": ""}, want: "unfinished", paths: []string{"mtp.safetensors"}},
		"extra beside an adapter": {files: files{"e.safetensors": shard("e"), "adapter_model.bin": ""}, want: "adapter_model.bin", paths: []string{"e.safetensors"}},
		"extra beside OpenCLIP":   {files: files{"e.safetensors": shard("e"), "open_clip_pytorch_model.bin": "", "open_clip_config.json": ""}, want: "open_clip_pytorch", paths: []string{"e.safetensors"}},
		"modular pipeline":        {files: files{"e.safetensors": shard("e"), "modular_model_index.json": ""}, want: "pipeline", paths: []string{"e.safetensors"}},
		"default without its shards": {
			files: files{modelIndex: weights(`"a":"gone"`), "model.fp16.safetensors": shard("a")}, want: "is missing", paths: []string{"model.fp16.safetensors"}, variants: []string{"fp16"},
		},
		"root of a cache":        {files: files{"snapshots/abc/" + defaultName: shard("a"), "refs/main": "abc"}, want: "cache", paths: []string{"snapshots/abc/"}},
		"config names a missing": {files: files{defaultName: shard("a"), configName: `{"transformers_weights":"w.safetensors"}`}, want: `"w.safetensors"`, paths: []string{defaultName}},

		"one shard":               {files: files{"model_00002-of-00072.safetensors": shard("a")}, want: "one shard of 72"},
		"short numbers":           {files: files{"model-1-of-2.safetensors": shard("a")}, want: "one shard of 2"},
		"counted from zero":       {files: files{"model-00000-of-00001.safetensors": shard("a")}, want: "one shard"},
		"shard of a variant":      {files: files{"model-00001-of-00002.fp16.safetensors": shard("a")}, want: "fetch model.safetensors.index.fp16.json"},
		"adapter beside a shard":  {files: files{"adapter_model.safetensors": shard("l"), "model-00001-of-00002.safetensors": shard("a")}, want: "has no index"},
		"stale index hides model": {files: files{componentIndex: weights(`"a":"gone"`), component: shard("a")}, want: "other models", paths: []string{component}},
		"download in progress":    {files: files{defaultName: shard("a"), defaultName + ".aria2": ""}, want: "unfinished"},
		"broken link":             {files: files{defaultName: "->../../blobs/1"}, want: `broken link to "../../blobs/1"`},
		"broken link of a shard":  {files: with(twoShards(), files{"model-00002-of-00002.safetensors": "->gone"}), want: "broken link"},
		"broken link of an index": {files: with(twoShards(), files{modelIndex: "->gone"}), want: "broken link"},
		"variant as a path":       {files: twoShards(), variant: "../x", want: "not a word"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Chdir(t.TempDir())
			fill(t, ".", c.files)
			_, err := OpenFor(t.Context(), ".", c.variant, tensor.Selection{})
			if wantError(t, err, c.want); c.paths == nil {
				return
			}
			choice, _ := errors.AsType[*ChoiceError](err)
			if choice == nil || strings.Join(choice.Paths, " ") != "./"+strings.Join(c.paths, " ./") || !slices.Equal(choice.Variants, c.variants) {
				t.Fatalf("got %#v", choice)
			}
			for _, path := range choice.Paths {
				_, err := Open(t.Context(), path)
				check(t, err)
			}
			for _, variant := range choice.Variants {
				_, err := OpenFor(t.Context(), ".", variant, tensor.Selection{})
				check(t, err)
			}
		})
	}
}

func TestVariantOfANamedFile(t *testing.T) {
	t.Chdir(t.TempDir())
	fill(t, ".", files{"x.fp16.safetensors": shard("a")})
	_, err := OpenFor(t.Context(), "x.fp16.safetensors", "fp16", tensor.Selection{})
	check(t, err)
	if _, err := OpenFor(t.Context(), "x.fp16.safetensors", "bf16", tensor.Selection{}); !errors.Is(err, fs.ErrInvalid) {
		t.Errorf("got %v", err)
	}
}
