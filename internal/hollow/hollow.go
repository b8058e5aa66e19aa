// Package hollow lets benchmarks build the catalog of a store that is far
// larger than their disk.
package hollow

import "errors"

// Data is a reader for PutFrom that makes the store drop the tensor's bytes. The
// tensor gets real places and made-up checksums, so reading it fails. The store's
// file should be a sparse one that is already long enough.
type Data struct{}

// Read is never called by a store.
func (Data) Read([]byte) (int, error) { return 0, errors.New("hollow data has no bytes") }
