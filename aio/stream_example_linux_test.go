package aio_test

import (
	"context"
	"encoding/gob"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/nvmeaio/nvmeaio/aio"
)

func ExampleEngine_CreateStream() {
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
	ctx, path := context.Background(), filepath.Join(dir, "checkpoint.gob")

	w, err := engine.CreateStream(ctx, path)
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = w.Abort() }() // an early return keeps the last checkpoint
	if err := gob.NewEncoder(w).Encode([]float32{0.5, 1.5}); err != nil {
		log.Fatal(err)
	}
	if err := w.Close(); err != nil {
		log.Fatal(err)
	}

	r, err := engine.OpenStream(ctx, path)
	if err != nil {
		log.Fatal(err)
	}
	defer r.Close()
	var weights []float32
	if err := gob.NewDecoder(r).Decode(&weights); err != nil {
		log.Fatal(err)
	}
	fmt.Println(weights)
	// Output: [0.5 1.5]
}
