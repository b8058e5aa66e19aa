package main

import (
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/nvmeaio/nvmeaio/swap"
)

// This file has the flags that several commands for safetensors share.

func selectionFlags(cmd *cobra.Command, names, include, exclude *[]string) {
	flags := cmd.Flags()
	flags.StringArrayVar(names, "tensor", nil, "only the tensor of this `name`; can be repeated")
	flags.StringArrayVar(include, "include", nil, "only the tensors that match this `pattern`, in which * is any characters; can be repeated")
	flags.StringArrayVar(exclude, "exclude", nil, "leave out the tensors that match this `pattern`; can be repeated")
}

func variantFlag(cmd *cobra.Command, variant *string) {
	cmd.Flags().StringVar(variant, "variant", "", "read the folder's variant of this `name`, such as fp16")
}

// dtypeNames has the names that safetensors, PyTorch and model cards use.
var dtypeNames = map[string]swap.DType{
	"bf16": swap.BF16, "bfloat16": swap.BF16,
	"f16": swap.F16, "fp16": swap.F16, "float16": swap.F16,
	"f32": swap.F32, "fp32": swap.F32, "float32": swap.F32,
	"f64": swap.F64, "fp64": swap.F64, "float64": swap.F64,
}

func dtypeFlag(cmd *cobra.Command, dtype *swap.DType) {
	cmd.Flags().Func("dtype", "cast floating-point tensors to this `dtype`: BF16, F16, F32 or F64", func(name string) error {
		if *dtype = dtypeNames[strings.ToLower(name)]; *dtype == "" {
			return errors.New("want BF16, F16, F32 or F64")
		}
		return nil
	})
}

func metadataFlag(cmd *cobra.Command, metadata map[string]string) {
	cmd.Flags().Func("metadata", "add `KEY=VALUE` to the files' metadata; can be repeated", func(pair string) error {
		key, value, ok := strings.Cut(pair, "=")
		if !ok || key == "" {
			return errors.New("want KEY=VALUE")
		}
		metadata[key] = value
		return nil
	})
}
