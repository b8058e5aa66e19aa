package swap

import "github.com/nvmeaio/nvmeaio/internal/safetensors"

// A WarningKind says what a Warning is about.
type WarningKind string

// The kinds of Warning. Later releases may add more.
const (
	// WarnLeftOut names weight files in the folder or its subfolders that were not read or copied.
	WarnLeftOut WarningKind = safetensors.LeftOut
	// WarnHidden names a second model that has the same name as the chosen one.
	WarnHidden WarningKind = safetensors.Hidden
	// WarnUnlisted names tensors that are in a shard and not in the index. They are read.
	WarnUnlisted WarningKind = safetensors.Unlisted
	// WarnPartial names a file that may be only a part of a model, such as one shard of several.
	WarnPartial WarningKind = safetensors.Partial
	// WarnReplaced names the tensors that an import replaces, or the files that an
	// export replaces beside the weights that it was told to.
	WarnReplaced WarningKind = safetensors.Replaced
	// WarnStale names files that keep their old weights beside an export.
	WarnStale WarningKind = safetensors.Stale
	// WarnMismatch names tensors that do not fit ExportOptions.Like or StripPrefix.
	WarnMismatch WarningKind = safetensors.Mismatch
	// WarnNotCast names the tensors of quantized weights, which keep their dtype.
	WarnNotCast WarningKind = "not-cast"
	// WarnOverflow names tensors in which a cast to F16 has made numbers infinite.
	WarnOverflow WarningKind = "overflow"
)

// A Warning tells of something in an import or an export that is no error, but
// may not be what the user meant. It is plain data, and belongs to its receiver.
type Warning struct {
	Kind WarningKind
	// Names has all the tensors, or all the files as paths from the model's folder.
	// An index stands for its shards.
	Names []string
	// Message is one line for people, with the first few of the names.
	Message string
}

func (w Warning) String() string { return w.Message }

// tell passes warnings on to a function that may be nil.
func tell(warn func(Warning), warnings []safetensors.Warning) {
	for i := 0; i < len(warnings) && warn != nil; i++ {
		warn(Warning{WarningKind(warnings[i].Kind), warnings[i].Names, warnings[i].Message})
	}
}

// tellOfTensors warns of the named tensors, if there are any.
func tellOfTensors(warn func(Warning), kind WarningKind, text string, names []string) {
	tell(warn, safetensors.TensorWarning(string(kind), text, names))
}

// Warnings tells what suggests that the model is not all that its path holds, or
// not the one that was meant, as ImportOptions.Warn does. It searches the model's
// folder when it is called.
func (m *Safetensors) Warnings() (warnings []Warning) {
	if m.path != "" {
		tell(func(w Warning) { warnings = append(warnings, w) }, m.model.Warnings())
	}
	return warnings
}
