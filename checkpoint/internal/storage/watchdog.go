package storage

import (
	"context"
	"crypto/tls"
	"net"
	"net/http/httptrace"
	"sync"
	"time"
)

// A watchdog ends the stalls of an upload. Cancelling it would lose all its parts and
// yet leave them stored, so the watchdog first closes its connections. The driver then
// sends the stalled part again, or fails and can still abort. It is safe for concurrent use.
type watchdog struct {
	cancel context.CancelCauseFunc

	mu          sync.Mutex
	connections map[net.Conn]bool // at most one for each request, and parts and tries are bounded
}

// newWatchdog returns the context for the driver.
func newWatchdog(ctx context.Context) (context.Context, *watchdog) {
	w := &watchdog{connections: make(map[net.Conn]bool)}
	ctx, w.cancel = context.WithCancelCause(ctx)
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: w.note}), w
}

func (w *watchdog) note(got httptrace.GotConnInfo) {
	conn := got.Conn
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn() // TLS would first send a closing message, which could stall too
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.connections[conn] = true
}

// watch begins a wait. Unless that stops, it closes the connections after limit, and
// cancels after twice that.
func (w *watchdog) watch(limit time.Duration) (stop func()) {
	first := time.AfterFunc(limit, w.disconnect)
	second := time.AfterFunc(2*limit, func() { w.cancel(errStalled(2 * limit)) })
	return func() {
		first.Stop()
		second.Stop()
	}
}

// disconnect may hit a connection that has gone on to another request, which is then retried.
func (w *watchdog) disconnect() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for conn := range w.connections {
		_ = conn.Close() // it may be closed already
	}
	clear(w.connections)
}
