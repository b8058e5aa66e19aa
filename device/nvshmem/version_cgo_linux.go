package nvshmem

/*
static void vendor_version(void *f, int *v) {
	((void (*)(int *, int *, int *))f)(&v[0], &v[1], &v[2]);
}
*/
import "C"

import (
	"fmt"
	"unsafe"

	"github.com/nvmeaio/nvmeaio/device/internal/dl"
)

func libraryVersion(path string) (string, error) {
	lib, err := dl.Open(path)
	if err != nil {
		return "", err
	}
	var f unsafe.Pointer
	if err := lib.Resolve(dl.Symbol{Name: "nvshmemx_vendor_get_version_info", Addr: &f}); err != nil {
		return "", err
	}
	var v [3]C.int
	C.vendor_version(f, &v[0])
	return fmt.Sprintf("%d.%d.%d", v[0], v[1], v[2]), nil
}
