package aio_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/nvmeaio/nvmeaio/aio"
)

func Example() {
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()

	engine, err := aio.New(aio.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer engine.Close()
	file, err := engine.OpenFile(filepath.Join(dir, "tensor"), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		log.Fatal(err)
	}

	// The read overlaps the write, so it runs after it.
	got := make([]byte, 5)
	write := aio.NewWrite(file, []byte("hello, disk"), 0)
	read := aio.NewRead(file, got, 0)
	if err := engine.Submit(context.Background(), write, read); err != nil {
		log.Fatal(err)
	}
	// ... compute while the disk works ...
	if err := aio.WaitAll(write, read); err != nil {
		log.Fatal(err)
	}
	fmt.Println(string(got))
	// Output: hello
}
