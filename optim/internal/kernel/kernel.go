// Package kernel is the arithmetic of the optimizers, on slices in memory.
//
// Each loop exists in Go and in assembly, and all versions give the same bits.
// So none uses a fused multiply-add or an approximate instruction, and the Go
// code converts each product to float32, which keeps the compiler from fusing it.
//
// The slices of one call have equal lengths, unless its comment says otherwise.
// No function keeps them, and all are safe for concurrent use.
package kernel

// Name returns the instruction set in use: "avx512", "avx2", "neon" or "go".
func Name() string { return "go" }
