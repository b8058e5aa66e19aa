package checkpoint

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"

	"github.com/nvmeaio/nvmeaio/internal/safetensors"
	"github.com/nvmeaio/nvmeaio/swap"
)

// The contents of a save are the files that a view becomes.
type contents struct {
	view     *swap.Store
	manifest *manifest
	shards   []shardPlan
	compared []*piece // those that only rank 0 stores, and that this rank reads for their checksums
	meter    *meter
}

type shardPlan struct {
	header []byte
	pieces []*piece // in the order of their bytes
	size   int64
}

const (
	// A shard ends before it passes either limit, unless it has only one tensor. A failed
	// upload starts its shard again, and a header has a limit.
	shardData    = 4 << 30
	shardTensors = 1 << 12

	readBudget = 32 << 20
	// A tile stays in the CPU's cache from the store's checksum to ours and the copy.
	tileSize = 512 << 10
)

func planContents(ctx context.Context, view *swap.Store, opts SaveOptions) (*contents, error) {
	pieces, err := describe(ctx, view, opts.Split, opts.Rank, opts.Ranks)
	if err != nil {
		return nil, err
	}
	if len(pieces) > maxTensors {
		return nil, fmt.Errorf("the store has %d tensors; the limit is %d", len(pieces), maxTensors)
	}
	m := &manifest{Version: formatVersion, Metadata: map[string]string{}, Shards: headerList{}, Tensors: append(pieceList{}, pieces...)}
	maps.Copy(m.Metadata, view.Metadata())
	c := &contents{view: view, manifest: m}
	var groups [][]*piece
	var total, filled int64
	for _, p := range pieces {
		size := p.share(opts.Rank, opts.Ranks).Size()
		p.checksums, total = newChecksums(size), total+size
		if !p.isStoredBy(opts.Rank, opts.Ranks) {
			c.compared = append(c.compared, p)
			continue
		}
		if n := len(groups); n == 0 || filled+size > shardData || len(groups[n-1]) == shardTensors {
			groups, filled = append(groups, nil), 0
		}
		groups[len(groups)-1], filled = append(groups[len(groups)-1], p), filled+size
	}
	for _, group := range groups {
		if err := cmp.Or(ctx.Err(), c.addShard(group, opts.Rank, opts.Ranks)); err != nil {
			return nil, err
		}
	}
	c.meter = newMeter(total, opts.Progress, opts.BytesPerSecond)
	return c, nil
}

// shardingInfo is a tensor's entry in the metadata that PyTorch's reader needs.
type shardingInfo struct {
	SavedOffsets []int64 `json:"saved_offsets"`
	GlobalShape  []int64 `json:"global_shape"` // ours, so that an import notices a missing shard
}

func (c *contents) addShard(pieces []*piece, rank, ranks int) error {
	entries, sharding := make([]safetensors.Entry, len(pieces)), make(map[string]shardingInfo, len(pieces))
	for i, p := range pieces {
		s := p.share(rank, ranks)
		entries[i] = safetensors.Entry{Name: s.Name, DType: string(s.DType), Shape: s.Shape, Size: s.Size()}
		sharding[p.Name] = shardingInfo{s.offsets, p.Shape}
	}
	text, _ := json.Marshal(sharding) // it has nothing that could fail
	layouts, err := safetensors.Plan(entries, map[string]string{"format": "pt", "DCP_SHARDING_INFO": string(text)}, 0)
	if err != nil {
		return err
	}
	shard := shardPlan{header: layouts[0].Header, size: int64(len(layouts[0].Header))}
	header := shardHeader{shard.size, newChecksums(shard.size)}
	header.add(shard.header, 0)
	for _, i := range layouts[0].Order {
		pieces[i].Shard, pieces[i].Offset = len(c.shards)+1, shard.size
		shard.pieces, shard.size = append(shard.pieces, pieces[i]), shard.size+entries[i].Size
	}
	c.shards, c.manifest.Shards = append(c.shards, shard), append(c.manifest.Shards, header)
	return nil
}

// A fileWriter stores what fill writes. It may call fill again, to start over.
type fileWriter func(name string, size int64, fill func(io.Writer) error) error

// write writes the shards and then the manifest, and completes rec.
func (c *contents) write(ctx context.Context, rec *record, writeFile fileWriter) error {
	if err := c.copy(ctx, c.compared, io.Discard); err != nil {
		return err
	}
	rec.ShardSizes = make([]int64, len(c.shards))
	for i, shard := range c.shards {
		rec.ShardSizes[i] = shard.size
		before := c.meter.done
		err := writeFile(rec.shardFile(i+1).name, shard.size, func(w io.Writer) error {
			c.meter.done = before
			if _, err := w.Write(shard.header); err != nil {
				return err
			}
			return c.copy(ctx, shard.pieces, w)
		})
		if err != nil {
			return err
		}
	}
	text, err := c.manifest.encode()
	if err != nil {
		return err
	}
	rec.Fingerprint, rec.ManifestSize, rec.ManifestSHA256 = c.manifest.fingerprint(), int64(len(text)), digest(text)
	return writeFile(rec.manifestFile().name, rec.ManifestSize, func(w io.Writer) error {
		_, err := w.Write(text)
		return err
	})
}

// copy writes the tensors to w, one after another, and fills in their checksums.
func (c *contents) copy(ctx context.Context, pieces []*piece, w io.Writer) error {
	groups := make([]swap.Group, len(pieces))
	for i, p := range pieces {
		groups[i].Read = []string{p.Name}
	}
	var own error
	err := c.view.Sweep(ctx, groups, swap.SweepOptions{Budget: readBudget, TileSize: tileSize}, func(t swap.Tile) error {
		p, data := pieces[t.Group], t.Read[0]
		p.add(data, t.Offset*int64(p.DType.Bits())/8)
		if _, own = w.Write(data); own == nil {
			own = c.meter.add(ctx, len(data))
		}
		return own
	})
	if own != nil {
		return own // not the fault of the store
	}
	return err
}
