package tensor

import (
	"errors"
	"io/fs"
	"slices"
	"testing"
)

func TestSelection(t *testing.T) {
	type list = []string
	all := list{"", "a.0.w", "a.0.w/exp_avg", "a.1.w", "b[0]", "é\nx"}
	for _, c := range []struct {
		Selection
		want list
		err  error
	}{
		{Selection{}, nil, nil},
		{Selection{Names: list{}}, list{}, nil},
		{Selection{Include: list{"*"}}, all, nil},
		{Selection{Include: list{"a*g", "?\n*"}}, list{"a.0.w/exp_avg", "é\nx"}, nil},
		{Selection{Include: list{"a.*"}, Exclude: list{"*/*"}}, list{"a.0.w", "a.1.w"}, nil},
		{Selection{Include: list{"a.[!0].w", `b\[0]`}}, list{"a.1.w", "b[0]"}, nil},
		{Selection{Include: list{"a.1.w", "*1*"}}, list{"a.1.w"}, nil},
		{Selection{Names: list{"z", "a.1.w"}, Include: list{"b*"}, Exclude: list{"a*"}}, list{"b[0]", "z"}, nil},
		{Selection{Include: list{"a.0"}}, nil, fs.ErrNotExist},
		{Selection{Include: list{"*"}, Exclude: list{"a*", "c*"}}, nil, fs.ErrNotExist},
		{Selection{Exclude: list{"*"}}, nil, fs.ErrInvalid},
		{Selection{Exclude: list{"b["}}, nil, fs.ErrInvalid},
	} {
		got, err := c.Pick(slices.Values(all))
		if !slices.Equal(got, c.want) || (got == nil) != (c.want == nil) || !errors.Is(err, c.err) {
			t.Errorf("%q: got %q, %v", c.Selection, got, err)
		}
	}
}
