package main

import (
	"fmt"
	"io"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/nvmeaio/nvmeaio/internal/cli"
	"github.com/nvmeaio/nvmeaio/internal/size"
	"github.com/nvmeaio/nvmeaio/swap"
)

// Names, metadata and file names come from strangers' files. Nothing of them
// that could steer a terminal or forge a line is printed as it is.

// printable quotes s if it has anything to escape.
func printable(s string) string {
	if quoted := strconv.Quote(s); s == "" || len(quoted) != len(s)+2 || strings.TrimSpace(s) != s {
		return quoted
	}
	return s
}

// warn prints a warning on a line of its own, also while a progress bar is shown.
func warn(cmd *cobra.Command, message string) {
	cli.ClearLine(cmd.ErrOrStderr())
	note(cmd, "warning: %s", oneLine(message))
}

func warner(cmd *cobra.Command) func(swap.Warning) {
	return func(w swap.Warning) { warn(cmd, w.Message) }
}

// brief is printable for metadata, which can hold whole pictures.
func brief(s string) string {
	if start := fmt.Sprintf("%.200s", s); len(start) < len(s) {
		return fmt.Sprintf("%q... (%s; --json shows all)", start, size.Format(int64(len(s))))
	}
	return printable(s)
}

// escape rewrites what is neither printable nor a line's end with \u, which JSON reads too.
func escape(s string) string {
	var b strings.Builder
	for _, r := range s {
		switch {
		case r == '\n' || strconv.IsPrint(r):
			b.WriteRune(r)
		case utf8.RuneLen(r) == utf8.UTFMax:
			high, low := utf16.EncodeRune(r)
			fmt.Fprintf(&b, `\u%04x\u%04x`, high, low)
		default:
			fmt.Fprintf(&b, `\u%04x`, r)
		}
	}
	return b.String()
}

type printableError struct{ error }

func (e printableError) Error() string { return escape(message(e.error)) }

func (e printableError) Unwrap() error { return e.error }

// message is the text of err without the name of its package.
func message(err error) string {
	return strings.TrimPrefix(strings.TrimPrefix(err.Error(), "swap: "), "checkpoint: ")
}

// oneLine is escape for text that must stay on its line.
func oneLine(s string) string { return escape(strings.ReplaceAll(s, "\n", "; ")) }

func printJSON(w io.Writer, v any) error { return cli.PrintJSON(escaper{w}, v) }

// An escaper escapes in pieces, as text can grow sixfold. Each Write must hold whole characters.
type escaper struct{ w io.Writer }

func (e escaper) Write(p []byte) (n int, _ error) {
	for n < len(p) {
		end := min(n+64<<10, len(p))
		for end < len(p) && !utf8.RuneStart(p[end]) {
			end++
		}
		if _, err := io.WriteString(e.w, escape(string(p[n:end]))); err != nil {
			return n, err
		}
		n = end
	}
	return n, nil
}

func countTensors(n int) string {
	if n == 1 {
		return "1 tensor"
	}
	return fmt.Sprintf("%d tensors", n)
}

// withBar runs do under a progress bar, and returns the bytes that it reported.
func withBar(cmd *cobra.Command, verb string, do func(swap.Progress) error) (moved int64, err error) {
	bar := cli.NewBar(cmd.ErrOrStderr())
	defer bar.Clear()
	bar.Set(verb, 0)
	var shown int64
	err = do(func(done, total int64) {
		// Tiny tensors report far more often than a bar can change.
		if moved = done; done-shown > total/1000 {
			shown = done
			bar.Set(fmt.Sprintf("%s %s of %s", verb, size.Format(done), size.Format(total)), float64(done)/float64(total))
		}
	})
	return moved, err
}
