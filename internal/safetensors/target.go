package safetensors

import (
	"cmp"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"github.com/nvmeaio/nvmeaio/internal/tensor"
)

// This file keeps an export from leaving a folder in which a loader would find
// other weights than the new ones, or a mixture.

func (f *folder) refuse(format string, args ...any) error {
	return tensor.Refusef(fs.ErrExist, format, args...)
}

// entry returns the file that a loader has to open.
func (f *folder) entry() string {
	if f.sharded {
		return f.index
	}
	return f.single
}

func (f *folder) checkTarget(d *directory) error {
	if f.isFolder {
		if err := f.checkLoader(d); err != nil {
			return err
		}
	}
	if err := f.checkNotShard(d); err != nil {
		return err
	}
	return f.checkNotHidden(d)
}

// checkNotHidden fails if a file that stays has the model's name, and comes before the new one.
func (f *folder) checkNotHidden(d *directory) error {
	if f.single != f.name.single() {
		return nil // no loader looks for that name
	}
	if f.keepSingle && !f.name.prefersIndex() && exists(d.path(f.single)) {
		if !slices.ContainsFunc(d.models, func(c candidate) bool { return c.file == f.index && c.lists(f.single) }) {
			return f.refuse("%q would still be loaded in the place of the index; export to the folder, or remove that file", d.path(f.single))
		}
		f.keepSingle = false // it is a shard of the model that is being replaced
	}
	// The index of a variant has several spellings, and an export replaces only one.
	written := candidate{modelName: f.name, file: f.entry(), isIndex: f.sharded}
	for _, c := range d.models {
		if c.isIndex && c.modelName == f.name && c.file != f.index && c.rank() < written.rank() {
			return f.refuse("%q would still be loaded in the place of %q; export to that index, or remove it", d.path(c.file), f.entry())
		}
	}
	return nil
}

// checkLoader fails if the folder's usual loader looks for other files than the new ones.
func (f *folder) checkLoader(d *directory) error {
	config := d.config
	if f.Like != nil && f.Like.has(configName) {
		config = f.Like.config
		config.weights = "" // the copy will name the new file
	}
	stem := d.loaderStem()
	switch {
	case d.isPipeline():
		return f.refuse("the folder is a pipeline, whose loader would still take the models in its subfolders; export to one of those, such as %q",
			d.path(cmp.Or(append(d.modelFolders(), "unet/")...)))
	case config.weights != "" && config.weights != f.entry():
		return f.refuse("%s says to load %q, and not %q; export to %q, or elsewhere", configName, config.weights, f.entry(), d.path(config.weights))
	case stem != "" && stem != f.name.stem:
		name := modelName{stem, f.name.variant}
		return f.refuse("%q would still be loaded, and not %q; to replace that model, export to %q",
			cmp.Or(d.fileOf(stem), name.single()), f.entry(), d.path(name.single()))
	case f.name.stem != adapterStem && d.has(adapterConfigName):
		return f.refuse("the adapter %q would still be applied to the new weights; move it and %s away, or export elsewhere",
			cmp.Or(d.fileOf(adapterStem), adapterStem+extension), adapterConfigName)
	case f.name.stem == adapterStem && f.entry() != adapterStem+extension:
		return fmt.Errorf("peft loads only %s, and neither shards nor variants: %w", adapterStem+extension, fs.ErrInvalid)
	}
	return nil
}

// checkNotShard fails if the file that would be replaced is a part of a larger model.
// Of an export to a folder or to shards, checkIndex sees to that.
func (f *folder) checkNotShard(d *directory) error {
	if f.isFolder || f.keepSingle {
		return nil
	}
	listed := false
	for _, c := range d.models {
		if !c.lists(f.single) {
			continue
		}
		listed = true
		alone := len(c.parsed.shards) == 1
		if alone && c.file == f.index || !f.sharded && (alone || f.ShardByShard) && c.parsed.agrees(f.single, f.Tensors) {
			continue
		}
		return f.refuse("%q is a shard of the model of %q; to replace that model, export to %q", f.single, c.file, d.path(c.file))
	}
	if set, several := parseShardName(f.single); several && !listed && !f.ShardByShard && exists(d.path(f.single)) {
		return f.refuse("%q is one shard of %s, and the others would keep their old weights; export to the folder, or under another name", f.single, set.count)
	}
	return nil
}

// replacesIndex reports whether one file has to take the place of an index too,
// since that would otherwise be loaded instead, or no longer be true. It then
// makes that the model's index. A journal shows that a killed export was doing the same.
func (f *folder) replacesIndex(d *directory) bool {
	for _, c := range d.models {
		own := c.file == f.index || c.file == f.name.index() && f.single == f.name.single()
		if own && (f.name.prefersIndex() && strings.HasSuffix(f.single, extension) || c.lists(f.single)) {
			f.index = c.file
			return !c.lists(f.single) || !c.parsed.agrees(f.single, f.Tensors)
		}
	}
	return f.name.prefersIndex() && exists(f.path(f.journal()))
}

// warnOfStale names the files in which the folder still has the old model.
func (f *folder) warnOfStale() {
	d, err := readDirectory(f.dir, f.name.variant)
	if err != nil {
		return // the export has succeeded, and has listed the folder before
	}
	var stale []string
	for _, c := range d.models {
		if c.stem == f.name.stem && c.file != f.entry() {
			stale = append(stale, c.file)
		}
	}
	for _, file := range d.files {
		if _, isShard := parseShardName(file + extension); legacyStem(file) == f.name.stem && !isShard {
			stale = append(stale, file)
		}
	}
	slices.Sort(stale)
	f.Warnings = append(f.Warnings, fileWarning(Stale, "the folder keeps other copies of the model, which have their old weights", stale)...)
}
