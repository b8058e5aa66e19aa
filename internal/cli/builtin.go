package cli

import (
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// mendBuiltins makes cobra's help and completion fail on a name that they do
// not know. By themselves they print help and succeed, which a shell would source.
func mendBuiltins(root *cobra.Command) {
	root.InitDefaultHelpCmd()
	root.InitDefaultCompletionCmd()
	for _, c := range root.Commands() {
		switch c.Name() {
		case "completion":
			c.RunE = func(c *cobra.Command, _ []string) error { return c.Help() }
		case "help":
			c.Args = func(_ *cobra.Command, args []string) error {
				if _, rest, err := root.Find(args); err != nil || len(rest) > 0 {
					return fmt.Errorf("unknown command %q", strings.Join(args, " "))
				}
				return nil
			}
		}
	}
	// Help takes a flag's quoted word for its argument, but completion shows the quotes.
	if len(os.Args) > 1 && os.Args[1] == cobra.ShellCompRequestCmd {
		walk(root, func(c *cobra.Command) {
			c.Flags().VisitAll(func(f *pflag.Flag) { _, f.Usage = pflag.UnquoteUsage(f) })
		})
	}
}
