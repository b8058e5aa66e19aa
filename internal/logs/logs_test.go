package logs

import (
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestFloodIsLimitedAndCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		l := New(slog.New(slog.NewTextHandler(&out, nil)))
		for range 1000 {
			l.Warn("often")
		}
		l.Warn("once")
		if text := out.String(); strings.Count(text, "WARN msg=often\n") != 10 || !strings.Contains(text, "msg=once\n") {
			t.Errorf("logged:\n%s", text)
		}
		time.Sleep(time.Minute)
		out.Reset()
		l.Warn("often")
		l.Warn("often")
		if text := out.String(); strings.Count(text, "msg=often dropped=990\n") != 1 || !strings.HasSuffix(text, "msg=often\n") {
			t.Errorf("a minute later it logged:\n%s", text)
		}
	})
}
