//go:build !linux

package atomicfile

import (
	"os"

	"github.com/nvmeaio/nvmeaio/internal/sysio"
)

func openUnnamed(string, string) *os.File { return nil }
func linkUnnamed(*os.File, string) error  { return sysio.Supported() }
