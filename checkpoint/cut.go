package checkpoint

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nvmeaio/nvmeaio/internal/tensor"
	"github.com/nvmeaio/nvmeaio/swap"
)

// Rows returns the range of n rows that belongs to rank, as torch.chunk cuts them:
// each rank takes n/ranks rows, rounded up, so the last ones may get fewer or none.
// Zero ranks mean one. A rank that does not exist gets none.
func Rows(n int64, rank, ranks int) (start, end int64) {
	if ranks = cmp.Or(ranks, 1); n <= 0 || rank < 0 || ranks < 0 {
		return 0, 0
	}
	each := ceilDiv(n, int64(ranks))
	if int64(rank) >= ceilDiv(n, each) {
		return n, n
	}
	start = int64(rank) * each
	return start, start + min(each, n-start)
}

func ceilDiv(a, b int64) int64 { return a/b + min(a%b, 1) }

// A cut says how a tensor is shared among the ranks.
type cut string

const (
	uncut  cut = ""     // every rank has all of it
	byRows cut = "rows" // along dimension 0, as Rows says
	// byBlocks is for the scales of 8-bit moments, if the rows of their parameter are not
	// whole blocks. Each rank then has the shape [1, blocks of its own elements, moments].
	byBlocks cut = "blocks"
)

// These are fixed by the stored state of package optim.
const (
	scalesSuffix = "/scales"
	blockLen     = 256
)

// A whole is a tensor as all ranks have it together.
type whole struct {
	Name  string     `json:"name"`
	DType swap.DType `json:"dtype"`
	Shape shape      `json:"shape"`
	Cut   cut        `json:"cut,omitempty"`

	// The rows that decide the cut, and the elements of each. They are the
	// parameter's if the cut is byBlocks.
	rows, rowLen int64
}

// A share is the part of a whole that one rank has.
type share struct {
	swap.Info
	offsets    []int64 // on each dimension
	start, end int64   // in the bytes of the whole
}

func (w *whole) share(rank, ranks int) share {
	s := share{Info: swap.Info{Name: w.Name, DType: w.DType, Shape: slices.Clone(w.Shape)}, offsets: make([]int64, len(w.Shape))}
	if w.Cut == uncut {
		s.end = s.Size()
		return s
	}
	from, to := Rows(w.rows, rank, ranks)
	axis := 0
	if w.Cut == byBlocks {
		axis, from, to = 1, w.blocksBefore(from, ranks), w.blocksBefore(to, ranks)
	}
	s.Shape[axis] = from
	s.start = s.Size()
	s.Shape[axis], s.offsets[axis] = to-from, from
	s.end = s.start + s.Size()
	return s
}

// blocksBefore counts the blocks of the ranks whose rows end at or before row. Each
// rank begins a new block.
func (w *whole) blocksBefore(row int64, ranks int) int64 {
	_, each := Rows(w.rows, 0, ranks)
	if each == 0 {
		return 0
	}
	return row/each*ceilDiv(each*w.rowLen, blockLen) + ceilDiv(row%each*w.rowLen, blockLen)
}

// holders returns the range of the saved ranks that hold what rank needs.
func (w *whole) holders(rank, ranks, savedRanks int) (first, end int) {
	from, to := Rows(w.rows, rank, ranks)
	_, each := Rows(w.rows, 0, savedRanks)
	switch {
	case w.Cut == uncut:
		return 0, 1
	case from == to:
		return 0, 0
	}
	return int(from / each), int(ceilDiv(to, each))
}

// checkReshard returns why w cannot be cut anew. Its answer is the same for all ranks.
func (w *whole) checkReshard(savedRanks, ranks int) error {
	_, was := Rows(w.rows, 0, savedRanks)
	_, is := Rows(w.rows, 0, ranks)
	endsBlock := func(rows int64) bool { return rows == w.rows || rows*w.rowLen%blockLen == 0 }
	if w.Cut != byBlocks || was == is || endsBlock(was) && endsBlock(is) {
		return nil
	}
	return fmt.Errorf("%w: the 8-bit moments of %.200q have a scale for each block of %d elements, and with rows of %d elements, %d ranks have other blocks than %d. "+
		"Restore onto %d ranks, which one machine can do in turn; on each, call optim.New with Config.Moments set to F32 or BF16, "+
		"or with Config.F32Moments naming every split parameter whose rows are not whole blocks; commit, and save in a new Attempt",
		ErrReshard, strings.TrimSuffix(w.Name, scalesSuffix), blockLen, w.rowLen, ranks, savedRanks, savedRanks)
}

// measure checks w, and fills in its rows. For the cut byBlocks it needs the
// parameter, which must have been measured.
func (w *whole) measure(parameter *whole) error {
	size, err := tensor.Size(string(w.DType), w.Shape)
	if err = cmp.Or(tensor.CheckName(w.Name), err); err != nil {
		return err
	}
	switch w.Cut {
	case uncut:
	case byRows:
		if len(w.Shape) == 0 {
			return errors.New("a scalar has no rows to cut")
		}
		if w.rows = w.Shape[0]; size > 0 {
			w.rowLen = size * 8 / int64(w.DType.Bits()) / w.rows
		}
		if w.rowLen*int64(w.DType.Bits())%8 != 0 {
			return fmt.Errorf("a row of %d elements of %s is not a whole number of bytes", w.rowLen, w.DType)
		}
	case byBlocks:
		if parameter == nil || parameter.Cut != byRows || w.DType != swap.U32 || len(w.Shape) != 3 || w.Shape[0] != 1 {
			return errors.New("only the scales of a parameter that is cut by rows can be cut by blocks")
		}
		w.rows, w.rowLen = parameter.rows, parameter.rowLen
	default:
		return fmt.Errorf("unknown cut %.40q", w.Cut)
	}
	return nil
}
