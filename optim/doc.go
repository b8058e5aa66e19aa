// Package optim runs the optimizer step of a model whose state is in a store, as
// DeepSpeed does with offload_optimizer on NVMe.
//
// [New] names the parameters, which are tensors of a [swap.Store].
// [Optimizer.Step] takes their gradients and gives back the new weights. It passes
// over master weights and moments once, in a fixed amount of memory.
// [Optimizer.Accumulate] sums gradients on disk for a later step.
//
// A step waits for the disk, so it gets faster with fewer bytes: see
// Config.Moments and Config.NoMaster.
//
// All state is in the store, and lasts or rolls back with its commits. Results are
// the same to the bit for any budget, number of workers and processor, and after a kill.
package optim
