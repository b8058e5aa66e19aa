package main

import (
	"context"

	"github.com/gomlx/gomlx/pkg/core/dtypes"
	"github.com/gomlx/gomlx/pkg/core/graph"
	"github.com/gomlx/gomlx/pkg/core/tensors"
	mlcontext "github.com/gomlx/gomlx/pkg/ml/context"
	"github.com/gomlx/gomlx/pkg/ml/train/optimizers"
)

// inMemory is the trainer that uses GoMLX's own AdamW.
type inMemory struct {
	model  *model
	update *mlcontext.Exec
}

func newInMemory(m *model) (*inMemory, error) {
	adamW := optimizers.Adam().WeightDecay(weightDecay).Epsilon(epsilon).Done()
	update, err := mlcontext.NewExec(m.backend, m.vars, func(vars *mlcontext.Context, batch, rate *graph.Node) *graph.Node {
		loss := m.loss(vars, batch)
		optimizers.LearningRateVar(vars, dtypes.Float32, peakRate).SetValueGraph(rate)
		adamW.UpdateGraph(vars, loss.Graph(), loss)
		return loss
	})
	return &inMemory{m, update}, err
}

func (t *inMemory) train(_ context.Context, step int64) (float32, error) {
	loss, err := t.update.Exec1(t.model.batch(step), float32(peakRate*schedule(step)))
	if err != nil {
		return 0, err
	}
	return tensors.ToScalar[float32](loss), nil
}
