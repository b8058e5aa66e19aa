package swap

import (
	"time"

	"github.com/nvmeaio/nvmeaio/swap/internal/transfer"
)

// Reading the clock around the checksums of a tiny tile would cost over 1% of its time.
// So only one in sampleEvery is timed, and stands for those that follow it.
const (
	tinyTile    = 32 << 10 // elements
	sampleEvery = 32
)

// A worker is what one goroutine of a sweep keeps from tile to tile.
type worker struct {
	lists [][]byte // for the Tile
	watch transfer.Stopwatch

	tinyTiles      int
	skip, isSample bool          // say how the checksums of the current tile are timed
	beforeSample   time.Duration // the worker's time in checksums
}

func (w *worker) beginTile(t tile) {
	if w.skip, w.isSample = false, false; t.end-t.begin >= tinyTile {
		return
	}
	w.tinyTiles++
	if w.isSample = w.tinyTiles%sampleEvery == 1; w.isSample {
		w.watch.Stop() // settles the checksums of the tiles before it
		w.watch.ExpectChecksums(0)
		w.beforeSample = w.watch.Spent[transfer.Checksums]
	}
	w.skip = !w.isSample
}

func (w *worker) beginChecksums() {
	if !w.skip {
		w.watch.Switch(transfer.Checksums)
	}
}

func (w *worker) endTile(workers int) {
	if w.isSample {
		w.watch.Switch(transfer.Function)
		took := (w.watch.Spent[transfer.Checksums] - w.beforeSample) * time.Duration(workers) // Spent has only its share
		w.watch.ExpectChecksums((sampleEvery - 1) * took)
	}
}
