//go:build !cgo || !linux

package ascend_test

import (
	"errors"
	"testing"

	"github.com/nvmeaio/nvmeaio/device/ascend"
)

func TestUnsupported(t *testing.T) {
	_, countErr := ascend.Count()
	_, openErr := ascend.Open(0)
	if !errors.Is(countErr, errors.ErrUnsupported) || !errors.Is(openErr, errors.ErrUnsupported) {
		t.Errorf("Count: %v; Open: %v", countErr, openErr)
	}
}
