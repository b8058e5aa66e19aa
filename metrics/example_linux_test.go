package metrics_test

import (
	"context"
	"fmt"
	"log"
	"net/http/httptest"
	"os"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/nvmeaio/nvmeaio/metrics"
	"github.com/nvmeaio/nvmeaio/swap"
)

func ExampleNewStoreCollector() {
	store, err := swap.Open(os.TempDir(), swap.Options{Temporary: true})
	if err != nil {
		log.Fatal(err)
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics.NewStoreCollector(store, "weights"))
	handler := promhttp.HandlerFor(registry, promhttp.HandlerOpts{}) // a program serves it at /metrics

	if err := store.PutZeros(context.Background(), swap.Info{Name: "w", DType: swap.F32, Shape: []int64{1000}}); err != nil {
		log.Fatal(err)
	}
	page := httptest.NewRecorder()
	handler.ServeHTTP(page, httptest.NewRequest("GET", "/metrics", nil))
	for line := range strings.Lines(page.Body.String()) {
		if strings.HasPrefix(line, "nvmeaio_store_tensor") {
			fmt.Print(line)
		}
	}
	if err := store.Close(); err != nil {
		log.Fatal(err)
	}
	// Output:
	// nvmeaio_store_tensor_bytes{store="weights"} 4000
	// nvmeaio_store_tensors{store="weights"} 1
}
