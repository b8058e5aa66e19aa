package cli

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra"
)

func run(args ...string) (status int, output string) {
	var depth int
	var limit int64
	root := &cobra.Command{Use: "tool"}
	sub := &cobra.Command{Use: "sub", Args: cobra.NoArgs, RunE: func(c *cobra.Command, _ []string) error {
		if depth == 13 {
			return errors.New("unlucky")
		}
		fmt.Fprintf(c.OutOrStdout(), "depth %d limit %d", depth, limit)
		return nil
	}}
	CountVar(sub.Flags(), &depth, "queue_depth", "")
	SizeVar(root.PersistentFlags(), &limit, "max-size", "")
	root.AddCommand(sub)
	var out bytes.Buffer
	root.SetOut(&out)
	root.SetErr(&out)
	root.SetArgs(args)
	return Run(root), out.String()
}

func TestRun(t *testing.T) {
	for _, c := range []struct {
		args   string
		status int
		want   string
	}{
		{"sub", 0, "depth 0 limit 0"},
		{"sub --queue_depth 8 --max-size 1.5k", 0, "depth 8 limit 1536"},
		{"sub --queue-depth=8 --max_size=1m", 0, "depth 8 limit 1048576"},
		{"sub --help", 0, "--queue_depth n"},
		{"sub --help", 0, "--max-size size"},
		{"--version", 0, "tool "},
		{"sub --queue_depth 13", 1, "tool: unlucky\n"},
		{"sub --queue_depth 0", 2, "must be at least 1"},
		{"sub --queue_depth 1k", 2, "not a whole number"},
		{"sub --queue_depth 99999999999999999999", 2, "out of range"},
		{"sub --max-size 1,5G", 2, "comma"},
		{"sub --nope", 2, "Run 'tool sub --help'"},
		{"sub extra", 2, `"extra"`},
		{"nope", 2, "unknown command"},
	} {
		if status, output := run(strings.Fields(c.args)...); status != c.status || !strings.Contains(output, c.want) {
			t.Errorf("%s: status %d and %q; want %d and %q", c.args, status, output, c.status, c.want)
		}
	}
}

func TestBarIsSilentOffATerminal(t *testing.T) {
	f, err := os.Create(filepath.Join(t.TempDir(), "log"))
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	bar := NewBar(f)
	bar.Set("step", 0.5)
	bar.Clear()
	if text, err := os.ReadFile(f.Name()); err != nil || len(text) > 0 {
		t.Errorf("the file holds %q, %v", text, err)
	}
}
