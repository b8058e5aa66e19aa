package cuda_test

import (
	"context"
	"log"
	"os"

	"github.com/nvmeaio/nvmeaio/aio"
	"github.com/nvmeaio/nvmeaio/device/cuda"
)

// Read the start of a file into a device's memory, once the kernels that use it have run.
func Example() {
	d, err := cuda.Open(0)
	if err != nil {
		log.Fatal(err)
	}
	defer d.Close()
	weights, err := d.Alloc(1 << 30)
	if err != nil {
		log.Fatal(err)
	}

	engine, err := aio.New(aio.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer engine.Close()
	file, err := engine.OpenFile("weights.bin", os.O_RDONLY, 0)
	if err != nil {
		log.Fatal(err)
	}
	ctx := context.Background()
	var stream uintptr // the handle of the stream that has your kernels; 0 is the default stream
	if err := weights.WaitStream(ctx, stream); err != nil {
		log.Fatal(err)
	}
	if err := engine.Do(ctx, aio.NewDeviceRead(file, weights, 0)); err != nil {
		log.Fatal(err)
	}
}
