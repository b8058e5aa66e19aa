package main

import (
	"testing"

	"gocloud.dev/blob"
)

// A driver registers its scheme when it is linked, and brings its vendor's whole SDK.
func TestLinksNoBucketDriver(t *testing.T) {
	if schemes := blob.DefaultURLMux().BucketSchemes(); len(schemes) > 0 {
		t.Errorf("aiobench has drivers for %v", schemes)
	}
}
