package textfile

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf16"
)

func wide(s string, order binary.AppendByteOrder) string {
	var b []byte
	for _, unit := range utf16.Encode([]rune(s)) {
		b = order.AppendUint16(b, unit)
	}
	return string(b)
}

func TestDecode(t *testing.T) {
	const want = "{\n\"größe 😀 \ufffd\": 1\n}\n"
	for _, newline := range []string{"\n", "\r\n", "\r"} {
		for _, mark := range []string{"", "\ufeff", "\ufeff\ufeff"} {
			s := mark + strings.ReplaceAll(want, "\n", newline)
			for _, raw := range []string{s, wide(s, binary.LittleEndian), wide(s, binary.BigEndian)} {
				if got, err := Decode([]byte(raw)); string(got) != want || err != nil {
					t.Errorf("Decode(%q) = %q, %v", raw, got, err)
				}
			}
		}
	}
}

func TestDecodeRefuses(t *testing.T) {
	for raw, want := range map[string]string{
		"{\n\"gr\xf6\xdfe\"\n}":         "line 2 is not valid UTF-8",
		"\xff\xfe{\x00}":                "middle of a character",
		"\xff\xfe\x3d\xd8":              "half a character",
		"\xff\xfe\x3d\xd8{\x00":         "half a character",
		"\xff\xfe\x00\x00{\x00\x00\x00": "UTF-32",
	} {
		if _, err := Decode([]byte(raw)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Decode(%q): %v, want %q", raw, err, want)
		}
	}
}

func TestReadLimit(t *testing.T) {
	path := filepath.Join(t.TempDir(), "text")
	if err := os.WriteFile(path, []byte("ab\r\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	if got, err := Read(path, 4); string(got) != "ab\n" || err != nil {
		t.Errorf("at the limit: %q, %v", got, err)
	}
	if _, err := Read(path, 3); err == nil || !strings.Contains(err.Error(), "limit of 3 bytes") {
		t.Errorf("past the limit: %v", err)
	}
}
