package main

import (
	"errors"
	"fmt"
	"net/url"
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
	if step := stepSuffix.FindStringSubmatch(location); step != nil { // as ls prints it
		return fmt.Errorf("REPO is the folder above %s, which holds all steps; name a step with --step", step[1])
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

var (
	urlStart   = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9+.-]*://`)
	stepSuffix = regexp.MustCompile(`(?:^|/)(step-\d{9,})(?:/attempt-[^/?]+)?/?(?:\?|$)`)
)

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
