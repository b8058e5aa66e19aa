package timing

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestBusyCountsOverlappingJobsOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var b Busy
		after := func(pause, wantBusy, wantIdle time.Duration) {
			t.Helper()
			time.Sleep(pause * time.Second)
			if busy, idle := b.Totals(); busy != wantBusy*time.Second || idle != wantIdle*time.Second {
				t.Fatalf("busy for %v and idle for %v, want %ds and %ds", busy, idle, wantBusy, wantIdle)
			}
		}
		after(100, 0, 0)
		b.Begin()
		after(1, 1, 0)
		b.Begin()
		after(2, 3, 0)
		b.End()
		after(4, 7, 0)
		b.End()
		after(8, 7, 8)
		b.Begin()
		after(16, 23, 8)
	})
}
