// Package cuda gives the engine access to the memory of NVIDIA GPUs.
//
// It loads the CUDA driver at run time, so it builds without the toolkit. It
// works in each GPU's primary context, which it shares with the CUDA runtime
// and PyTorch. It needs Linux and cgo; elsewhere it compiles and Open fails.
//
// It is tested against a test double of the driver, and has not run on a GPU.
package cuda
