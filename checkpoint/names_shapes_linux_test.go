package checkpoint

import (
	"testing"

	"github.com/nvmeaio/nvmeaio/swap"
)

func TestEmptyNameIsSavedAndCut(t *testing.T) {
	tensors := []swap.Tensor{randomTensor(1, "", swap.F32, 7, 3), randomTensor(1, "/exp_avg", swap.F32, 7, 3), randomTensor(1, "w", swap.U8, 5)}
	for _, split := range []map[string]int64{nil, {"": 7}} {
		r, j := folderRepo(t), jobOf(split, tensors...)
		j.save(t, r, 1, "a", 2)
		wantStep(t, r, 1, j)
		for rank := range 3 {
			got, err := restored(t, r, 1, rank, 3)
			if must(t, err); !got.equal(j.share(rank, 3)) {
				t.Errorf("with the split %v, rank %d of 3 has other contents", split, rank)
			}
		}
	}
}
