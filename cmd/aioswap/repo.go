package main

import (
	"errors"
	"fmt"
	"net/url"
	"os"
	"path"
	"regexp"

	"github.com/spf13/cobra"
	_ "gocloud.dev/blob/s3blob" // for s3:// URLs

	"github.com/nvmeaio/nvmeaio/checkpoint"
)

const repoHelp = `REPO is a folder, or a URL such as s3://BUCKET/FOLDER?region=REGION.
Credentials come from AWS's environment variables and files.`

// withRepo runs do on the checkpoints at location.
func withRepo(cmd *cobra.Command, location string, do func(*checkpoint.Repo) error) error {
	// Otherwise AWS's SDK logs a line for each range that comes without a checksum of S3's.
	// A checkpoint has its own.
	if name := "AWS_RESPONSE_CHECKSUM_VALIDATION"; os.Getenv(name) == "" {
		_ = os.Setenv(name, "when_required") // it fails only for a bad name
	}
	repo, err := checkpoint.Open(cmd.Context(), location)
	if errors.Is(err, errors.ErrUnsupported) && urlStart.MatchString(location) {
		return fmt.Errorf("%s URLs are not supported; REPO is a folder, or an s3:// or file:// URL", urlStart.FindString(location))
	} else if err != nil {
		return err
	}
	return errors.Join(do(repo), repo.Close())
}

// withExistingRepo is withRepo that does not let a slip in a folder's name pass for a lack of checkpoints.
func withExistingRepo(cmd *cobra.Command, location string, do func(*checkpoint.Repo) error) error {
	return withRepo(cmd, location, func(repo *checkpoint.Repo) error {
		if folder, ok := folderOf(location); ok && isAbsent(folder) {
			return fmt.Errorf("the folder %s does not exist", printable(folder))
		}
		return do(repo)
	})
}

var urlStart = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9+.-]*://`)

// folderOf returns the folder that checkpoint.Open takes location for, unless that is a bucket.
func folderOf(location string) (string, bool) {
	if !urlStart.MatchString(location) {
		return location, true
	}
	u, err := url.Parse(location)
	if err != nil || u.Scheme != "file" {
		return "", false
	}
	return path.Join(u.Path, u.Query().Get("prefix")), true
}
