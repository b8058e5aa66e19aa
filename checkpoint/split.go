package checkpoint

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"

	"github.com/nvmeaio/nvmeaio/internal/safetensors"
	"github.com/nvmeaio/nvmeaio/swap"
)

// describe returns the wholes that the tensors of a rank's store are shares of, by name.
func describe(ctx context.Context, store *swap.Store, split map[string]int64, rank, ranks int) ([]*piece, error) {
	for _, name := range slices.Sorted(maps.Keys(split)) {
		if _, err := store.Stat(name); err != nil {
			return nil, errorf(fs.ErrInvalid, "Split names %.200q, which the last commit does not have", name)
		} else if split[name] < 0 {
			return nil, errorf(fs.ErrInvalid, "Split gives %.200q %d rows", name, split[name])
		}
	}
	var pieces []*piece
	for name := range store.Names() {
		info, err := store.Stat(name)
		if err = cmp.Or(err, ctx.Err()); err != nil {
			return nil, err
		}
		w, err := wholeOf(info, split, parameterOf(name, pieces), rank, ranks)
		// The whole shape is checked, so that all ranks agree whatever their share.
		if err = cmp.Or(err, safetensors.CheckShape(w.Shape)); err != nil {
			return nil, errorf(fs.ErrInvalid, "tensor %.200q: %w", name, err)
		}
		pieces = append(pieces, &piece{whole: w})
	}
	return pieces, nil
}

// parameterOf returns P for the name P/scales, or nil. The pieces are sorted by name.
func parameterOf(name string, pieces []*piece) *whole {
	if name, ok := strings.CutSuffix(name, scalesSuffix); ok {
		if p := findPiece(pieces, name); p != nil {
			return &p.whole
		}
	}
	return nil
}

func wholeOf(info swap.Info, split map[string]int64, parameter *whole, rank, ranks int) (whole, error) {
	w := whole{Name: info.Name, DType: info.DType, Shape: append([]int64{}, info.Shape...)}
	owner, isSplit := splitOwner(info.Name, split)
	switch named := owner == info.Name; {
	case !isSplit, !named && len(info.Shape) == 0: // such as P/step
		return w, w.measure(nil)
	case areBlockScales(info, parameter, rank, ranks):
		w.Cut, w.Shape[1] = byBlocks, parameter.blocksBefore(parameter.rows, ranks)
		return w, w.measure(parameter)
	case len(info.Shape) > 0:
		if start, end := Rows(split[owner], rank, ranks); info.Shape[0] != end-start {
			return w, fmt.Errorf("it has %d rows, but of the %d that Split gives for %.200q, rank %d of %d must have %d; see Rows",
				info.Shape[0], split[owner], owner, rank, ranks, end-start)
		}
		w.Shape[0] = split[owner]
	}
	w.Cut = byRows
	return w, w.measure(nil)
}

// splitOwner returns the name in split that name is cut like: itself, or the longest
// one that it continues with a slash.
func splitOwner(name string, split map[string]int64) (string, bool) {
	for end := len(name); end >= 0; end = strings.LastIndexByte(name[:end], '/') {
		if _, ok := split[name[:end]]; ok {
			return name[:end], true
		}
	}
	return "", false
}

// areBlockScales reports whether info has the shape that optim gives to scales which
// cannot have their parameter's rows.
func areBlockScales(info swap.Info, parameter *whole, rank, ranks int) bool {
	if parameter == nil || parameter.Cut != byRows || info.DType != swap.U32 || len(info.Shape) != 3 {
		return false
	}
	perRow := int64(1) // modulo blockLen; rowLen is 0 for a parameter without rows
	for _, n := range parameter.Shape[1:] {
		perRow = perRow * (n % blockLen) % blockLen
	}
	start, end := Rows(parameter.rows, rank, ranks)
	return perRow != 0 && info.Shape[0] == 1 && info.Shape[1] == ceilDiv((end-start)*parameter.rowLen, blockLen)
}
