package storage

import (
	"cmp"
	"net/url"
	"os"
	"slices"
	"strings"
)

// hasUserInfo reports whether u, or a URL among its parameters, has user:password@.
// A password with a slash moves the @ into the path.
func hasUserInfo(u *url.URL, query url.Values) bool {
	if u.User != nil || strings.Contains(u.Host, ":") && strings.Contains(u.Path, "@") {
		return true
	}
	return slices.ContainsFunc(query["endpoint"], func(endpoint string) bool { return strings.Contains(endpoint, "@") })
}

// The values of these parameters help to understand an error. Any other may be a secret.
var plainParameters = []string{"region", "endpoint", "profile", "use_path_style", "disable_https", "anonymous"}

var secretVariables = []string{"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AZURE_STORAGE_KEY", "AZURE_STORAGE_SAS_TOKEN"}

// A shorter value is no secret, and hiding it would garble the words that contain it.
const shortestSecret = 6

// secretsOf returns what hides the credentials that a driver or a server may repeat in an error.
func secretsOf(query url.Values) *strings.Replacer {
	var secrets []string
	for key, values := range query {
		for _, value := range values {
			if !slices.Contains(plainParameters, key) {
				secrets = append(secrets, value)
			} else if _, own, ok := strings.Cut(value, "?"); ok { // an endpoint's own query
				secrets = append(secrets, own)
			}
		}
	}
	for _, name := range secretVariables {
		secrets = append(secrets, os.Getenv(name))
	}
	var pairs []string
	if len(query) > 0 {
		pairs = append(pairs, "?"+query.Encode(), "")
	}
	// The longest first, since one may begin with another.
	slices.SortFunc(secrets, func(a, b string) int { return cmp.Compare(len(b), len(a)) })
	for _, s := range secrets {
		if len(s) >= shortestSecret {
			pairs = append(pairs, s, "REDACTED", url.QueryEscape(s), "REDACTED")
		}
	}
	return strings.NewReplacer(pairs...)
}

// A redactedError has the text of a driver's error without credentials. It wraps only
// a standard error such as fs.ErrNotExist, since the original still holds them.
type redactedError struct {
	text string
	kind error
}

func (e *redactedError) Error() string { return e.text }
func (e *redactedError) Unwrap() error { return e.kind }
