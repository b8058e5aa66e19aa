package safetensors

import (
	"cmp"
	"fmt"
	"io/fs"
	"slices"
	"strings"
)

var errManyIndexes = fmt.Errorf("the folder's indexes pass the limit of %d bytes in all", MaxHeaders)

// A ChoiceError refuses a folder that does not tell which model is meant.
type ChoiceError struct {
	Problem  string
	Paths    []string // each can be opened instead
	Variants []string // each can be asked for instead
}

func (e *ChoiceError) Error() string {
	if len(e.Paths) == 0 {
		return e.Problem
	}
	return e.Problem + "; name the one you mean: " + quoteSome(e.Paths, maxNamedFiles, "or")
}

// refuse returns a ChoiceError that offers the folder's models and its subfolders.
func (d *directory) refuse(format string, args ...any) error {
	e := &ChoiceError{Problem: fmt.Sprintf(format, args...)}
	for _, folder := range d.modelFolders() {
		e.Paths = append(e.Paths, d.path(folder))
	}
	var own []string
	for _, c := range d.models {
		own = append(own, d.path(c.file))
		if c.variant != "" && c.shardCount == "" && !d.isPipeline() && !slices.Contains(e.Variants, c.variant) {
			e.Variants = append(e.Variants, c.variant)
		}
	}
	if d.isPipeline() {
		e.Paths = append(e.Paths, own...)
	} else {
		e.Paths = append(own, e.Paths...)
	}
	return about(d.dir, e)
}

// mayHoldPieces reports whether only the files' headers can tell what the folder is.
func (d *directory) mayHoldPieces() bool {
	named := func(c candidate) bool { return c.isIndex || !c.isShard && slices.Contains(knownStems, c.stem) }
	return len(d.models) > 0 && !d.isPipeline() && d.config.weights == "" && !slices.ContainsFunc(d.models, named)
}

// choose returns the model that the folder stands for: the one that transformers,
// diffusers or peft would load, and else the only one.
func (d *directory) choose(variant string) (candidate, error) {
	if d.isPipeline() {
		return candidate{}, d.refuse("the folder is a pipeline, which has a model in each subfolder")
	}
	if d.config.weights != "" && variant == "" {
		return d.configured()
	}
	models, err := d.ofOneStem(variant)
	if err == nil {
		models, err = d.ofOneVariant(models, variant)
	}
	if err != nil {
		return candidate{}, err
	}
	c := slices.MinFunc(models, func(a, b candidate) int { return cmp.Compare(a.rank(), b.rank()) })
	if c.shardCount != "" {
		return c, about(d.dir, fmt.Errorf("%q is one shard of %s, but the folder has no index; fetch %s and all the shards, or name each shard in turn, such as %q",
			c.file, c.shardCount, c.index(), d.path(c.file)))
	}
	// An index that cannot be read might have listed the single file as one of its shards.
	for _, other := range models {
		if other.err != nil && (other.file == c.file || !c.isIndex) {
			return c, d.offerHidden(other, other.err)
		}
	}
	return c, nil
}

// rank orders the models of one name. Loaders take the lowest.
func (c candidate) rank() int {
	switch {
	case c.shardCount != "":
		return 5
	case c.isShard:
		return 4
	case !c.isIndex && c.prefersIndex():
		return 3
	case !c.isIndex:
		return 0
	case c.file == c.index():
		return 1
	}
	return 2
}

// offerHidden adds to the failure of a model that it hides another one.
func (d *directory) offerHidden(c candidate, err error) error {
	for _, other := range d.models {
		if other.modelName == c.modelName && other.file != c.file && other.shardCount == "" {
			return fmt.Errorf("%w; to read the folder's other model, name %q", err, d.path(other.file))
		}
	}
	return err
}

// configured returns the model that the config names.
func (d *directory) configured() (candidate, error) {
	for _, c := range d.models {
		if c.file == d.config.weights && c.shardCount == "" {
			return c, c.err
		}
	}
	return candidate{}, d.refuse("%s says that the weights are %q, which is no safetensors model of the folder", configName, d.config.weights)
}

// ofOneStem returns the models with the stem that counts, in all their variants.
func (d *directory) ofOneStem(variant string) ([]candidate, error) {
	if len(d.models) == 0 {
		return nil, d.refuseEmpty()
	}
	stem := d.loaderStem()
	own := d.modelsWhere(func(c candidate) bool { return c.stem == stem })
	if stem != "" && stem != adapterStem && len(own) > 0 {
		return own, nil
	}
	if legacy := d.fileOf(stem); stem != adapterStem && legacy != "" {
		// A converted file often keeps the original's stem.
		original, _, _ := strings.Cut(legacy, ".")
		original, _, _ = strings.Cut(original, "-")
		if own = d.modelsWhere(func(c candidate) bool { return c.stem == original }); len(own) == 0 {
			return nil, d.refuse("the folder's model is %q, which has to be converted to safetensors first, and its safetensors files may be something else", legacy)
		}
		return own, nil
	}
	models := d.modelsWhere(func(c candidate) bool { return variant == "" || c.variant == variant })
	if len(models) == 0 {
		return d.models, nil // for ofOneVariant to refuse
	}
	// Files beside an index are mostly extras of its model.
	if indexes := slices.DeleteFunc(slices.Clone(models), func(c candidate) bool { return !c.isIndex }); len(indexes) > 0 {
		models = indexes
	}
	if slices.ContainsFunc(models, func(c candidate) bool { return c.stem != models[0].stem }) {
		return nil, d.refuse("the folder has %d models", len(d.models))
	}
	return d.modelsWhere(func(c candidate) bool { return c.stem == models[0].stem }), nil
}

// ofOneVariant keeps the wanted variant. If none is wanted, that is the default, or else the only one.
func (d *directory) ofOneVariant(models []candidate, wanted string) ([]candidate, error) {
	variants := make(map[string][]candidate)
	for _, c := range models {
		variants[c.variant] = append(variants[c.variant], c)
	}
	switch {
	case variants[wanted] != nil:
		return variants[wanted], nil
	case wanted != "":
		return nil, d.refuse("the folder's model has no variant %q", wanted)
	case len(variants) > 1:
		return nil, d.refuse("the folder has %d variants of its model, and no default", len(variants))
	}
	return models, nil
}

func (d *directory) refuseEmpty() error {
	const problem = "the folder has no .safetensors file or index"
	if slices.Contains(d.folders, "snapshots") {
		return d.refuse(problem + ", but is a cache with a snapshots folder")
	}
	if i := slices.IndexFunc(d.files, isWeights); i >= 0 {
		return d.refuse(problem+"; convert %q first", cmp.Or(d.fileOf(d.loaderStem()), d.files[i]))
	}
	return d.refuse(problem)
}

// checkNamedVariant fails unless the file or index at path is of the wanted variant.
func checkNamedVariant(path, wanted string) error {
	if _, file := splitPath(path); wanted != "" && !strings.Contains(file, "."+wanted+".") && !strings.Contains(file, "."+wanted+"-") {
		return about(path, fmt.Errorf("a variant picks among the files of a folder, and this file is not of variant %q: %w", wanted, fs.ErrInvalid))
	}
	return nil
}
