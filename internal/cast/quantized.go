package cast

import (
	"fmt"
	"io/fs"
	"strings"
)

// Check returns why nothing can be cast to dtype. The empty dtype asks for no cast.
func Check(dtype string) error {
	if dtype != "" && Width(dtype) == 0 {
		return fmt.Errorf("cannot cast to %.40q; the dtype must be BF16, F16, F32 or F64: %w", dtype, fs.ErrInvalid)
	}
	return nil
}

// Quantized reports whether a floating-point tensor is part of a quantized weight,
// which a cast would spoil. Such a tensor has fewer than 16 bits, or is named after
// a weight that cannot be cast, as "l.weight.absmax" and "l.weight_scale" are.
// dtypeOf returns the dtype of another tensor of the model, or "".
func Quantized(name, dtype string, dtypeOf func(name string) string) bool {
	if Width(dtype) == 0 {
		return strings.HasPrefix(dtype, "F")
	}
	for _, marker := range []string{"weight.", "weight_"} {
		if i := strings.LastIndex(name, marker); i >= 0 {
			if weight := dtypeOf(name[:i] + "weight"); weight != "" && Width(weight) == 0 {
				return true
			}
		}
	}
	return false
}
