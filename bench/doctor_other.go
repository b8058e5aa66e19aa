//go:build !linux

package bench

import "context"

// Doctor refuses other systems before it gets here.
func (*Diagnosis) examineStorage(context.Context, string) {}
