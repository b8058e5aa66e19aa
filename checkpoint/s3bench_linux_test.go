package checkpoint_test

import (
	"bytes"
	"flag"
	"fmt"
	"io"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"golang.org/x/sync/errgroup"

	"github.com/nvmeaio/nvmeaio/checkpoint"
	"github.com/nvmeaio/nvmeaio/checkpoint/internal/s3test"
)

var (
	s3Size     = flag.Int("s3.size", 512, "MiB that BenchmarkS3 moves each way")
	s3PartSize = flag.Int("s3.part", 8, "MiB in each request of the plain transfers")
	s3Parallel = flag.Int("s3.parallel", 8, "requests that the plain transfers have in flight")
)

// BenchmarkS3 takes turns between Save and a plain upload, and between Restore and a plain
// download. It reports the medians of the rounds; a ratio above 1 means that we are faster.
//
// The plain transfers use the SDK's client directly. They go from and to memory, and
// check nothing, while Save reads a store and Restore checks, writes and commits one.
func BenchmarkS3(b *testing.B) {
	folder := s3test.NewFolder(b)
	repo, model := s3Open(b, folder.URL()), s3NewModel(1, *s3Size<<20/s3RowSize)
	from, into := s3Store(b, model.share(0, 1)...), s3Store(b)
	downloaded := make([]byte, len(model.weights))
	pairs := []struct {
		ours, plain     string
		doOurs, doPlain func() error
	}{
		{
			"save", "upload",
			func() error { return repo.Save(b.Context(), 1, from, checkpoint.SaveOptions{}) },
			func() error { return s3Upload(b, folder, model.weights) },
		},
		{
			"restore", "download",
			func() error { return repo.Restore(b.Context(), 1, into, checkpoint.RestoreOptions{}) },
			func() error { return s3Download(b, folder, downloaded) },
		},
	}
	speed := func(do func() error) float64 {
		syscall.Sync() // or this turn pays for the server's writes of the last
		start := time.Now()
		s3Must(b, do())
		return float64(len(model.weights)) / 1e6 / time.Since(start).Seconds()
	}
	figures := make(map[string][]float64)
	round := func(oursFirst bool) {
		for _, p := range pairs {
			var ours, plain float64
			if oursFirst {
				ours, plain = speed(p.doOurs), speed(p.doPlain)
			} else {
				plain, ours = speed(p.doPlain), speed(p.doOurs)
			}
			for unit, figure := range map[string]float64{p.ours + "-MB/s": ours, p.plain + "-MB/s": plain, p.ours + "/" + p.plain: ours / plain} {
				figures[unit] = append(figures[unit], figure)
			}
		}
		s3Must(b, repo.Delete(b.Context(), 1))
		folder.Delete(s3PlainName)
	}
	round(true) // warms up connections, memory and files
	clear(figures)
	for oursFirst := false; b.Loop(); oursFirst = !oursFirst {
		round(oursFirst)
	}
	if model.checkStore(b, into, 0, 1); !bytes.Equal(downloaded, model.weights) {
		b.Error("the plain download has wrong bytes")
	}
	b.ReportMetric(0, "ns/op")
	for unit, values := range figures {
		slices.Sort(values)
		b.ReportMetric((values[(len(values)-1)/2]+values[len(values)/2])/2, unit)
	}
}

const s3PlainName = "plain"

// s3InParts calls do in parallel for the parts of data, which count from 0.
func s3InParts(data []byte, do func(i int, part []byte) error) error {
	var group errgroup.Group
	group.SetLimit(*s3Parallel)
	for i, part := range slices.Collect(slices.Chunk(data, *s3PartSize<<20)) {
		group.Go(func() error { return do(i, part) })
	}
	return group.Wait()
}

func s3Upload(b *testing.B, f *s3test.Folder, data []byte) error {
	key := new(f.Prefix + s3PlainName)
	upload, err := f.Client.CreateMultipartUpload(b.Context(), &s3.CreateMultipartUploadInput{Bucket: &f.Bucket, Key: key})
	if err != nil {
		return err
	}
	parts := make([]types.CompletedPart, (len(data)-1)/(*s3PartSize<<20)+1)
	err = s3InParts(data, func(i int, part []byte) error {
		number := new(int32(i + 1))
		out, err := f.Client.UploadPart(b.Context(), &s3.UploadPartInput{Bucket: &f.Bucket, Key: key, UploadId: upload.UploadId, PartNumber: number, Body: bytes.NewReader(part)})
		if err == nil {
			parts[i] = types.CompletedPart{ETag: out.ETag, PartNumber: number}
		}
		return err
	})
	if err == nil {
		_, err = f.Client.CompleteMultipartUpload(b.Context(), &s3.CompleteMultipartUploadInput{
			Bucket: &f.Bucket, Key: key, UploadId: upload.UploadId, MultipartUpload: &types.CompletedMultipartUpload{Parts: parts},
		})
	}
	return err
}

func s3Download(b *testing.B, f *s3test.Folder, data []byte) error {
	return s3InParts(data, func(i int, part []byte) error {
		off := i * (*s3PartSize << 20)
		out, err := f.Client.GetObject(b.Context(), &s3.GetObjectInput{
			Bucket: &f.Bucket, Key: new(f.Prefix + s3PlainName), Range: new(fmt.Sprintf("bytes=%d-%d", off, off+len(part)-1)),
		})
		if err != nil {
			return err
		}
		defer out.Body.Close()
		_, err = io.ReadFull(out.Body, part)
		return err
	})
}
