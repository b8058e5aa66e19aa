//go:build cgo

package cuda_test

import (
	"testing"

	"go.uber.org/goleak"

	"github.com/nvmeaio/nvmeaio/device/cuda"
	"github.com/nvmeaio/nvmeaio/device/internal/contract"
	"github.com/nvmeaio/nvmeaio/internal/vendortest"
)

var vendor = contract.Vendor[*cuda.Memory, *cuda.Device]{
	Name: "cuda", Probe: cuda.Probe, Open: cuda.Open, Install: vendortest.CUDA,
	Calls: contract.Calls{
		Init: "cuInit", NewContext: "cuDevicePrimaryCtxRetain", SetContext: "cuCtxSetCurrent",
		Alloc: "cuMemAlloc_v2", Free: "cuMemFree_v2", Register: "cuMemHostRegister_v2", Unregister: "cuMemHostUnregister",
		NewStream: "cuStreamCreate", Synchronize: "cuStreamSynchronize",
		QueueToDevice: "cuMemcpyHtoDAsync_v2", QueueToHost: "cuMemcpyDtoHAsync_v2",
	},
}

func TestContract(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	vendor.Run(t)
}

func TestHardware(t *testing.T) { vendor.Hardware(t) }

func TestCountAndVersion(t *testing.T) {
	vendortest.CUDA(t, 5)
	if n, err := cuda.Count(); n != 5 || err != nil {
		t.Errorf("Count: %d, %v", n, err)
	}
	if r, err := cuda.Probe(); r.Version != "12.4" || err != nil {
		t.Errorf("Probe: %+v, %v", r, err)
	}
}
