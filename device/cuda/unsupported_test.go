//go:build !cgo || !linux

package cuda_test

import (
	"errors"
	"testing"

	"github.com/nvmeaio/nvmeaio/device/cuda"
)

func TestUnsupported(t *testing.T) {
	_, countErr := cuda.Count()
	_, openErr := cuda.Open(0)
	if !errors.Is(countErr, errors.ErrUnsupported) || !errors.Is(openErr, errors.ErrUnsupported) {
		t.Errorf("Count: %v; Open: %v", countErr, openErr)
	}
}
