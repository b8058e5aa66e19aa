// Package metrics has Prometheus collectors for an engine, a store, an optimizer
// and a checkpoint repository. docs/metrics.md lists the metrics, with queries for a dashboard.
//
// Each collector takes a name, which becomes the value of a label, so that one
// registry can hold several of a kind. Names of tensors are never labels.
//
// The collectors are safe for concurrent use. A scrape only reads counters: it does
// no I/O, does not wait for a running step or commit, and also works after Close.
package metrics
