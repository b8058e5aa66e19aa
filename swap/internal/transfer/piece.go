package transfer

import (
	"errors"
	"fmt"
	"io"
	"iter"

	"github.com/nvmeaio/nvmeaio/internal/extent"
	"github.com/nvmeaio/nvmeaio/swap/internal/format"
	"github.com/nvmeaio/nvmeaio/swap/internal/volume"
)

// A piece is up to one wave of a job, with the memory that the disk uses.
type piece struct {
	name     string
	runs     []format.Run
	sums     []uint32
	raw      bool
	start    int64 // in the tensor
	memory   []byte
	direct   []byte // memory in whole blocks, which is shorter or longer
	tail     []byte // stands in for the last, partial block of memory
	deliver  func(p []byte, off int64) error
	toCaller bool // deliver is the caller's function
	damaged  func(error)
	err      error // of its requests and its checksums, once its wave is settled

	// The requests of the wave that carry it. It may share the outer ones.
	first, end int
}

func (p *piece) stored() iter.Seq[format.Run] {
	return format.Between(p.runs, p.start, p.start+int64(len(p.memory)))
}

// appendRequests appends the requests of p, in whole units.
func (p *piece) appendRequests(requests []volume.Request, unit int) []volume.Request {
	p.first = len(requests)
	add := func(r volume.Request) {
		requests = volume.AppendRequest(requests, r)
		p.first = min(p.first, len(requests)-1)
	}
	for r := range p.stored() {
		from := int(r.Start - p.start)
		to := extent.RoundUp(from+int(r.Length), unit)
		if body := p.direct[from:min(to, len(p.direct))]; len(body) > 0 {
			add(volume.Request{Memory: body, Offset: r.Offset})
		}
		if to > len(p.direct) {
			add(volume.Request{Memory: p.tail[:unit], Offset: r.Offset + int64(len(p.direct)-from)})
		}
	}
	p.end = len(requests)
	return requests
}

// sum fills in the checksums of a write.
func (p *piece) sum() {
	if !p.raw {
		sumChunks(p.runs, p.sums, p.start, p.memory)
	}
}

// verify completes a read whose requests have ended with readErr.
func (p *piece) verify(vol *volume.Volume, readErr error) error {
	if errors.Is(readErr, io.EOF) {
		return fmt.Errorf("%w: the file ends before the tensor's data", format.ErrCorrupt)
	} else if readErr != nil {
		return readErr
	}
	if copy(p.memory[len(p.memory)-len(p.tail):], p.tail); p.raw {
		return nil
	}
	return verifyChunks(vol, p.runs, p.sums, p.start, p.memory)
}
