package swap

import (
	"math/bits"
	"time"

	"github.com/nvmeaio/nvmeaio/swap/internal/transfer"
)

// Reading the clock around the checksums of a tiny tile would be a noticeable part of its time.
// So of the tiles of similar length only one in sampleEvery is timed, and the others are estimated from it.
const (
	tinyBits    = 15
	tinyTile    = 1 << tinyBits // elements
	sampleEvery = 32
)

// A worker is what one goroutine of a sweep keeps from tile to tile.
type worker struct {
	lists [][]byte // for the Tile
	watch transfer.Stopwatch

	samples      [tinyBits + 1]sample // one for each power of two in a tile's length
	sample       *sample              // of the current tile; nil unless that is tiny
	beforeSample time.Duration        // the worker's time in checksums
}

// A sample stands for the tiny tiles of similar length.
type sample struct {
	tiles     int           // so far
	checksums time.Duration // of the last one that was timed
}

// estimated reports whether the checksums of the current tile are not timed.
func (w *worker) estimated() bool { return w.sample != nil && w.sample.tiles%sampleEvery != 1 }

func (w *worker) beginTile(t tile) {
	length := t.end - t.begin
	if w.sample = nil; length >= tinyTile {
		return
	}
	w.sample = &w.samples[bits.Len64(uint64(length))]
	if w.sample.tiles++; !w.estimated() {
		w.watch.Stop() // counts the checksums of the tiles before it
		w.beforeSample = w.watch.Spent[transfer.Checksums]
	}
}

func (w *worker) beginChecksums() {
	if !w.estimated() {
		w.watch.Switch(transfer.Checksums)
	}
}

func (w *worker) endTile() {
	if w.estimated() {
		w.watch.AddUntimedChecksums(w.sample.checksums)
	} else if w.sample != nil {
		w.watch.Switch(transfer.Function)
		w.sample.checksums = w.watch.Spent[transfer.Checksums] - w.beforeSample
	}
}
