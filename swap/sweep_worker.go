package swap

import (
	"time"

	"github.com/nvmeaio/nvmeaio/swap/internal/transfer"
)

// Reading the clock around the checksums of a tiny tile would be a noticeable part of its time.
// So only one in sampleEvery is timed, and the others are estimated from it.
const (
	tinyTile    = 32 << 10 // elements
	sampleEvery = 32
)

// A worker is what one goroutine of a sweep keeps from tile to tile.
type worker struct {
	lists [][]byte // for the Tile
	watch transfer.Stopwatch

	tinyTiles           int
	estimated, isSample bool          // say how the checksums of the current tile are counted
	beforeSample        time.Duration // the worker's time in checksums
	sample              time.Duration // what the last sample has added to that
}

func (w *worker) beginTile(t tile) {
	if w.estimated, w.isSample = false, false; t.end-t.begin >= tinyTile {
		return
	}
	w.tinyTiles++
	w.isSample = w.tinyTiles%sampleEvery == 1
	if w.estimated = !w.isSample; w.isSample {
		w.watch.Stop() // counts the checksums of the tiles before it
		w.beforeSample = w.watch.Spent[transfer.Checksums]
	}
}

func (w *worker) beginChecksums() {
	if !w.estimated {
		w.watch.Switch(transfer.Checksums)
	}
}

func (w *worker) endTile() {
	if w.estimated {
		w.watch.AddUntimedChecksums(w.sample)
	} else if w.isSample {
		w.watch.Switch(transfer.Function)
		w.sample = w.watch.Spent[transfer.Checksums] - w.beforeSample
	}
}
