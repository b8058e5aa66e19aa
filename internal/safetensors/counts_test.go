package safetensors

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/nvmeaio/nvmeaio/internal/tensor"
)

func TestTerseHeadersHaveABound(t *testing.T) {
	_, err := Plan(make([]Entry, MaxTensors+1), nil, 1)
	wantError(t, err, "limit of 1048576 tensors")

	const count = MaxDimensions/tensor.MaxRank + 1
	_, err = Plan(slices.Repeat([]Entry{{Shape: make([]int64, tensor.MaxRank)}}, count), nil, 1)
	wantError(t, err, "limit of 8388608 dimensions")

	text, shape := []byte("{"), strings.Repeat("0,", tensor.MaxRank-1)+"0"
	for i := range count {
		text = fmt.Appendf(text, `"%d":{"dtype":"U8","shape":[%s],"data_offsets":[0,0]},`, i, shape)
	}
	text[len(text)-1] = '}'
	wantError(t, new(Header).parse(text, new(counts)), "limit of 8388608 dimensions")
}

func TestHeaderIsAllocatedOnce(t *testing.T) {
	b, err := encodeHeader(nil, []Entry{{Name: "a", DType: "U8"}}, make([]int, 10_000))
	if check(t, err); cap(b) != len(b) {
		t.Errorf("a header of %d bytes holds %d", len(b), cap(b))
	}
}
