package main

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/nvmeaio/nvmeaio/swap"
)

func TestCheckRefusesAMixOfCommits(t *testing.T) {
	ctx := t.Context()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	store, err := swap.Open(filepath.Join(t.TempDir(), "store"), swap.Options{})
	must(err)
	defer store.Close()
	const last = 8
	for n := range last + 1 {
		if n > 0 {
			must(commit(ctx, store, n))
		}
		if got, err := check(ctx, store); got != n || err != nil {
			t.Fatalf("after commit %d, check gives %d, %v", n, got, err)
		}
	}
	for _, c := range []struct {
		change func() error
		want   string
	}{
		{func() error { return store.Put(ctx, tensor(2, 4)) }, "tensor 2 does not belong"},
		{func() error { return store.Put(ctx, tensor(0, last+1)) }, "tensor 0 does not belong"},
		{func() error { return store.SetMetadata(numberKey, "7") }, "does not belong to commit 7"},
		{func() error { return store.Delete("5") }, "has the tensors"},
		{func() error { return store.DeleteMetadata(numberKey) }, "has the tensors"},
	} {
		must(c.change())
		if _, err := check(ctx, store); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("check gives %v, want %q", err, c.want)
		}
		must(store.Rollback())
	}
}
