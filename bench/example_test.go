//go:build linux

package bench_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/nvmeaio/nvmeaio/bench"
)

func ExampleRun() {
	report, err := bench.Run(context.Background(), bench.Options{Folders: []string{os.TempDir()}, Size: 8 << 20, Loops: 2})
	if err != nil {
		log.Fatal(err)
	}
	// fmt.Print(report) would show the speeds as a table.
	fmt.Println(report.Verified, report.Read.Bytes>>20, "MiB")
	// Output: true 16 MiB
}
