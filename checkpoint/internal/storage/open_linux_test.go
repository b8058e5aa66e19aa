package storage

import (
	"errors"
	"io/fs"
	"path/filepath"
	"testing"

	"github.com/nvmeaio/nvmeaio/checkpoint/internal/s3test"
)

// s3Loopback keeps the driver on this machine, although Open sends nothing.
const s3Loopback = "region=r&endpoint=http://127.0.0.1:1"

func TestOpenLocates(t *testing.T) {
	s3test.UseDummyKeys()
	dir := t.TempDir()
	for location, want := range map[string]string{
		dir:                                     filepath.Join(dir, "x"),
		"file://" + dir:                         filepath.Join(dir, "x"),
		"file://localhost" + dir + "?prefix=a/": filepath.Join(dir, "a/x"),
		"s3://b?" + s3Loopback:                  "s3://b/x",
		"S3://b/?" + s3Loopback:                 "s3://b/x",
		"s3://b/run@2//a/?" + s3Loopback:        "s3://b/run@2/a/x",
		"s3://b?prefix=a&" + s3Loopback:         "s3://b/a/x",
		"s3://b/a%20z?prefix=c/&" + s3Loopback:  "s3://b/a z/c/x",
		"s3://b/../a?" + s3Loopback:             "s3://b/a/x",
	} {
		s, err := Open(t.Context(), location, Options{})
		if err != nil {
			t.Errorf("%s: %v", location, err)
			continue
		}
		if got, err := s.Locate("x"), s.Close(); got != want || err != nil {
			t.Errorf("%s: x is at %s, and Close gave %v; want %s", location, got, err, want)
		}
	}
}

func TestOpenRefuses(t *testing.T) {
	s3test.UseDummyKeys()
	for location, want := range map[string]error{
		"s3:/b/run":                    fs.ErrInvalid,
		"s3://b/run#2?" + s3Loopback:   fs.ErrInvalid,
		"s3://b/100%?" + s3Loopback:    fs.ErrInvalid,
		"s3://b?a=1;b=2&" + s3Loopback: fs.ErrInvalid,
		"file://elsewhere/checkpoints": fs.ErrInvalid,
		"nodriver://b":                 errors.ErrUnsupported,
	} {
		if s, err := Open(t.Context(), location, Options{}); !errors.Is(err, want) || s != nil {
			t.Errorf("%s: got %v, %v; want %v", location, s, err, want)
		}
	}
}
