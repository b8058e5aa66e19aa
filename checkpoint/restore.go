package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"runtime/trace"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/nvmeaio/nvmeaio/swap"
)

// RestoreOptions are the settings of Restore. The zero RestoreOptions restore the
// whole checkpoint onto one rank.
type RestoreOptions struct {
	Rank, Ranks int

	Progress swap.Progress
}

// Restore replaces all contents of into with this rank's share of a complete step, and
// commits. If it fails, the store is as it was; only if its own commit fails is it rolled
// back too. It needs room for the new contents beside the old, and keeps its snapshots.
//
// The rank gets the rows that Rows gives it of each tensor that was split, and all of
// each other. It gets its own metadata if the number of ranks is the same, and else that
// of rank 0. Restore reads only the ranges that it needs, and checks every byte.
//
// It fails with ErrReshard, on all ranks alike, if 8-bit moments cannot be cut exactly.
func (r *Repo) Restore(ctx context.Context, step int64, into *swap.Store, opts RestoreOptions) error {
	return r.call(ctx, fmt.Sprintf("restore step %d of", step), func() (err error) {
		ctx, task := trace.NewTask(ctx, "nvmeaio.restore")
		defer task.End()
		call := r.count(&r.stats.Restores, step, &opts.Progress)
		defer call.end()
		if opts.Ranks, err = checkRank(opts.Rank, opts.Ranks); err != nil {
			return err
		}
		if into == nil {
			return errNilStore
		}
		a, err := r.completeAttempt(ctx, step)
		if err != nil {
			return err
		}
		if err = a.unlessRemoved(ctx, a.restore(ctx, into, opts)); err == nil {
			call.saved = a.began().time()
		}
		return err
	})
}

func (a *attempt) restore(ctx context.Context, into *swap.Store, opts RestoreOptions) error {
	if a.badRecord != nil {
		return a.badRecord
	}
	base := 0 // the rank whose manifest gives the metadata
	if opts.Ranks == len(a.records) {
		base = opts.Rank
	}
	m, err := a.readManifest(ctx, a.records[base])
	if err != nil {
		return err
	}
	infos, total := make([]swap.Info, len(m.Tensors)), int64(0)
	for i, p := range m.Tensors {
		if err := p.checkReshard(len(a.records), opts.Ranks); err != nil {
			return err
		}
		infos[i] = p.share(opts.Rank, opts.Ranks).Info
		total += infos[i].Size()
	}
	spans, err := a.planSpans(ctx, m, base, opts)
	if err != nil {
		return err
	}
	data := newFetcher(ctx, a, spans, newMeter(total, opts.Progress, 0))
	defer data.close()
	if err := into.ReplaceAll(ctx, infos, m.Metadata, data); err != nil {
		return cmp.Or(data.err, err) // damage is the checkpoint's, not the store's
	}
	// Now that the contents are replaced, it is too late to cancel.
	if err := into.Commit(context.WithoutCancel(ctx)); err != nil {
		return errors.Join(err, into.Rollback())
	}
	return nil
}

// manifestsAtOnce bounds the memory for manifests, of which only the needed checksums are kept.
const manifestsAtOnce = 4

// planSpans returns the spans of the rank's shares, in the order of their bytes.
func (a *attempt) planSpans(ctx context.Context, m *manifest, base int, opts RestoreOptions) ([]span, error) {
	// A place is where in spans the part of one tensor that one saved rank holds belongs.
	type place struct{ tensor, span int }
	places, count := make(map[int][]place), 0
	for i, p := range m.Tensors {
		if p.share(opts.Rank, opts.Ranks).Size() == 0 {
			continue
		}
		for rank, end := p.holders(opts.Rank, opts.Ranks, len(a.records)); rank < end; rank++ {
			places[rank], count = append(places[rank], place{i, count}), count+1
		}
		if count > maxSpans {
			return nil, fmt.Errorf("this rank's share lies in more than the limit of %d pieces; restore onto more ranks", maxSpans)
		}
	}
	spans, headers := make([]span, count), make([][]span, len(a.records))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(manifestsAtOnce)
	for rank, places := range places {
		group.Go(func() (err error) {
			rec, held := a.records[rank], m
			if rank != base {
				if held, err = a.readManifest(ctx, rec); err != nil {
					return err
				}
			}
			shards := make(map[int]bool)
			for _, at := range places {
				p := held.Tensors[at.tensor] // equal fingerprints mean equal lists
				want, has := p.share(opts.Rank, opts.Ranks), p.share(rank, rec.Ranks)
				spans[at.span] = p.span(rec, max(want.start, has.start)-has.start, min(want.end, has.end)-has.start)
				shards[p.Shard] = true
			}
			for _, shard := range slices.Sorted(maps.Keys(shards)) {
				headers[rank] = append(headers[rank], held.headerSpan(rec, shard))
				err = cmp.Or(err, a.checkPresent(rec.shardFile(shard)))
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	return slices.Concat(append(headers, spans)...), nil
}

const maxSpans = 1 << 24
