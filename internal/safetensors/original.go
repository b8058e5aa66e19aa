package safetensors

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"slices"
	"strings"

	"github.com/nvmeaio/nvmeaio/internal/tensor"
)

// An Original is the folder that a model came from, and that an Output is to be
// like. Its weights may be gone, or in another format.
type Original struct {
	*directory
	name  modelName
	index *index // nil unless its weights are shards
	model *Model // nil unless they can be read
	cast  bool   // the caller has asked for a dtype
}

// OpenOriginal reads the names and headers in dir. If dir has the variant, that is the model.
func OpenOriginal(ctx context.Context, dir, variant string, cast bool) (*Original, error) {
	d, err := readDirectory(dir, variant)
	if err != nil {
		return nil, fmt.Errorf("the original has to be a model's folder: %w", err)
	}
	o := &Original{directory: d, name: modelName{stem: d.loaderStem()}, cast: cast}
	c, err := d.choose(variant)
	if err != nil && variant != "" {
		variant = ""
		c, err = d.choose(variant)
	}
	switch {
	case err == nil:
		o.name, o.index = c.modelName, c.parsed
		o.model, _ = OpenFor(ctx, dir, variant, tensor.Selection{}) // without it there is only less to compare
	case d.isPipeline(), o.name.stem == "" && len(d.models) > 0 && !d.has(configName):
		if choice, ok := errors.AsType[*ChoiceError](err); ok {
			err = about(dir, &ChoiceError{Problem: choice.Problem, Paths: slices.DeleteFunc(choice.Paths, func(p string) bool { return !strings.HasSuffix(p, "/") })})
		}
		return nil, fmt.Errorf("the original has to be the folder of one model: %w", err)
	case o.name.stem == "" && !d.has(configName):
		return nil, fmt.Errorf("the original has to be a model's folder, and %q has neither weights nor %s: %w", dir, configName, fs.ErrInvalid)
	case o.name.stem == "":
		o.name.stem = transformersStem
	}
	return o, ctx.Err()
}

// nameFor returns the name of the new model. After a cast, the original's
// variant could be the name of a dtype that the new model does not have.
func (o *Original) nameFor(variant string) modelName {
	if variant != "" || o.cast {
		return modelName{o.name.stem, variant}
	}
	return o.name
}

// plan puts each tensor in the shard where the original has it, and new ones in
// the last. It returns the original's names for the shards if they still fit.
func (o *Original) plan(tensors []Entry, metadata map[string]string, name modelName) ([]Layout, []string, error) {
	shardOf := make(map[string]int)
	err := o.index.each(func(name, shard string) error {
		shardOf[name], _ = slices.BinarySearch(o.index.shards, shard)
		return nil
	})
	if err != nil {
		return nil, nil, err
	}
	files, err := plan(tensors, metadata, func(groups iter.Seq[[]int]) []Layout {
		files := make([]Layout, max(len(o.index.shards), 1))
		for group := range groups {
			shard, ok := shardOf[tensors[group[0]].Name]
			if !ok {
				shard = len(files) - 1
			}
			files[shard].Order = append(files[shard].Order, group...)
		}
		return slices.DeleteFunc(files, func(l Layout) bool { return len(l.Order) == 0 })
	})
	unfit := func(shard string) bool {
		return strings.Contains(shard, "/") || shard[0] == '.' || !strings.HasSuffix(shard, extension) || shard == name.single()
	}
	if name != o.name || len(files) != len(o.index.shards) || slices.ContainsFunc(o.index.shards, unfit) {
		return files, nil, err
	}
	return files, o.index.shards, err
}

// compare returns how tensors differ from the original's, and whether they may have been cast.
func (o *Original) compare(tensors []Entry) (warnings []Warning, cast bool) {
	if o.model == nil {
		return nil, true
	}
	var added, missing []string
	have := make(map[string]bool, len(tensors))
	for _, t := range tensors {
		old, _, ok := o.model.Find(t.Name)
		if have[t.Name] = true; !ok {
			added = append(added, t.Name)
		}
		cast = cast || ok && old.DType != t.DType
	}
	for name := range o.model.names {
		if !have[name] {
			missing = append(missing, name)
		}
	}
	return slices.Concat(
		TensorWarning(Mismatch, "the export lacks tensors of the original", missing),
		TensorWarning(Mismatch, "the export has tensors that the original does not", added),
	), cast || o.cast
}

// mainDType returns the dtype that most of the floating-point numbers have, or "".
func mainDType(tensors []Entry) (main string) {
	numbers := make(map[string]int64)
	for _, t := range tensors {
		if configDTypes[t.DType] == "" {
			continue
		}
		if numbers[t.DType] += t.Size * 8 / int64(tensor.Types[tensor.Code(t.DType)].Bits); numbers[t.DType] > numbers[main] {
			main = t.DType
		}
	}
	return main
}
