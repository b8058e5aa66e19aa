package size

import (
	"math"
	"strings"
	"testing"
)

func TestParse(t *testing.T) {
	for text, want := range map[string]int64{
		"0": 0, "4096": 4096, "512B": 512, "010": 10, "010.5k": 10752, "2.0": 2,
		"64k": 64 << 10, "1M": 1 << 20, "1m": 1 << 20, "1MiB": 1 << 20, "1mb": 1 << 20, "1Mi": 1 << 20,
		"1 GiB": 1 << 30, "1.5G": 3 << 29, ".5K": 512, "0.1K": 102, "2T": 2 << 40, "1P": 1 << 50,
		"9223372036854775807": math.MaxInt64,
	} {
		if got, err := Parse(text); got != want || err != nil {
			t.Errorf("Parse(%q) = %d, %v; want %d", text, got, err, want)
		}
	}
}

func TestParseRefuses(t *testing.T) {
	for text, want := range map[string]string{
		"": "not a size", "M": "not a size", "-1": "not a size", "1X": "not a size", "1e3": "not a size",
		"0x10": "not a size", "1iB": "not a size", "1.2.3G": "not a size", "1/2G": "not a size",
		"1,5G": "comma", "1,000": "comma", "1.5": "whole number",
		"9223372036854775808": "too large", "8192P": "too large",
	} {
		if got, err := Parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Parse(%q) = %d, %v; want an error with %q", text, got, err, want)
		}
	}
}

func TestFormat(t *testing.T) {
	for n, want := range map[int64]string{
		0: "0 B", 512: "512 B", 4096: "4 KiB", 1 << 20: "1 MiB", 3 << 29: "1.5 GiB",
		100 << 20: "100 MiB", -2048: "-2 KiB", math.MinInt64: "-8 EiB",
	} {
		if got := Format(n); got != want {
			t.Errorf("Format(%d) = %q; want %q", n, got, want)
		}
	}
}
