package format_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/nvmeaio/nvmeaio/swap/internal/format"
	"github.com/nvmeaio/nvmeaio/swap/internal/formattest"
)

func TestFormat1RefusesAnEmptyName(t *testing.T) {
	p := formattest.Index{Tensors: []formattest.Tensor{{DType: "U8", Shape: []int64{0}}}}.Append(nil, sampleRoot)
	if _, _, err := readSealed(p, int64(len(p))); !errors.Is(err, format.ErrCorrupt) || !strings.Contains(err.Error(), "name is empty") {
		t.Errorf("got %v", err)
	}
}
