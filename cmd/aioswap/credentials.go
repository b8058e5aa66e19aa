package main

import (
	"io"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
)

// hideCredentials keeps the credentials of the URLs among args out of the error that ends
// the program. Package checkpoint does that for REPO, but a URL in the wrong place is
// repeated as an unknown command, a bad flag value or a missing file.
func hideCredentials(root *cobra.Command, args []string) {
	var pairs []string
	for _, arg := range args {
		if secret := secretPart(arg); secret != "" {
			quoted := strconv.Quote(secret)
			pairs = append(pairs, escape(secret), secret[:1]+"REDACTED", quoted[1:len(quoted)-1], secret[:1]+"REDACTED")
		}
	}
	stderr := root.ErrOrStderr()
	for _, cmd := range root.Commands() {
		cmd.SetErr(stderr) // a progress bar needs the terminal itself
	}
	root.SetErr(replacingWriter{stderr, strings.NewReplacer(pairs...)})
}

// secretPart returns the end of a URL that may hold credentials, from the / or ? before them.
func secretPart(arg string) string {
	_, rest, _ := strings.Cut(arg, "://")
	// A password may have a slash, and a folder's name an @.
	if at := strings.LastIndex(rest, "@"); at >= 0 && (strings.Contains(rest[:at], ":") || !strings.Contains(rest[:at], "/")) {
		return "/" + rest
	}
	if _, query, _ := strings.Cut(rest, "?"); query != "" {
		return "?" + query
	}
	return ""
}

// A replacingWriter must get each message in one Write.
type replacingWriter struct {
	w        io.Writer
	replacer *strings.Replacer
}

func (r replacingWriter) Write(p []byte) (int, error) {
	if _, err := io.WriteString(r.w, r.replacer.Replace(string(p))); err != nil {
		return 0, err
	}
	return len(p), nil
}
