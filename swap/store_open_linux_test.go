package swap

import (
	"errors"
	"os"
	"strings"
	"testing"
	"time"
)

// A commit to the file that had the name when Open began to wait would be lost.
func TestOpenTakesTheFileThatHasTheNameOnceItIsUnlocked(t *testing.T) {
	ctx, path, next, a := t.Context(), newStorePath(t), newStorePath(t), randomTensor("a", 1, 100)
	noError(t, openReal(t, next, Options{}).Close())
	holder, replaced := openReal(t, path, Options{}), make(chan error, 1)
	time.AfterFunc(lockPatience/10, func() { replaced <- errors.Join(os.Rename(next, path), holder.Close()) })
	s := openReal(t, path, Options{})
	noError(t, errors.Join(<-replaced, s.Put(ctx, a), s.Commit(ctx), s.Close()))
	wantState(t, openReal(t, path, Options{}), stateWith(a))
}

func TestSaveSparesAStoreWithOneSuperblock(t *testing.T) {
	ctx, path, a := t.Context(), newStorePath(t), randomTensor("a", 1, 100)
	s := openReal(t, path, Options{})
	noError(t, errors.Join(s.Put(ctx, a), s.Commit(ctx), s.Close()))
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	noError(t, err)
	_, err = f.Write(make([]byte, 4096))
	noError(t, errors.Join(err, f.Close()))
	if err := SaveSafetensors(ctx, path, nil, SaveOptions{}); err == nil || !strings.Contains(err.Error(), "it is a store") {
		t.Fatalf("got %v", err)
	}
	wantState(t, openReal(t, path, Options{}), stateWith(a))
}
