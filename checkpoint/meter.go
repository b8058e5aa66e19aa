package checkpoint

import (
	"context"
	"time"

	"golang.org/x/time/rate"

	"github.com/nvmeaio/nvmeaio/checkpoint/internal/storage"
	"github.com/nvmeaio/nvmeaio/swap"
)

// A meter counts the bytes of a call, reports them, and holds the call to its speed limit.
type meter struct {
	done, total int64 // done goes back when a file is started over
	reported    int64
	progress    swap.Progress
	limiter     *rate.Limiter // nil without a limit
}

// burst is what a limited call may catch up after a pause.
const burst = 1 << 20

func newMeter(total int64, progress swap.Progress, bytesPerSecond int64) *meter {
	m := &meter{total: total, progress: progress}
	if bytesPerSecond > 0 {
		m.limiter = rate.NewLimiter(rate.Limit(bytesPerSecond), burst)
		m.limiter.AllowN(time.Now(), burst) // a new one is full
	}
	return m
}

func (m *meter) add(ctx context.Context, n int) error {
	if m.done += int64(n); m.done > m.reported && m.progress != nil {
		m.reported = m.done
		m.progress(m.done, m.total)
	}
	for ; m.limiter != nil && n > 0; n -= burst {
		// WaitN would fail ahead of a deadline, with an error that does not match it.
		if err := storage.Sleep(ctx, m.limiter.ReserveN(time.Now(), min(n, burst)).Delay()); err != nil {
			return err
		}
	}
	return nil
}
