// Package textfile reads text as editors and shells save it.
package textfile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"unicode/utf16"
	"unicode/utf8"
)

// Read returns the decoded text of a file of at most limit bytes.
func Read(name string, limit int64) ([]byte, error) {
	f, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	var raw bytes.Buffer
	if info.Size() <= limit {
		raw.Grow(int(info.Size()) + bytes.MinRead)
		if _, err := raw.ReadFrom(io.LimitReader(f, limit+1)); err != nil {
			return nil, err
		}
	}
	if max(info.Size(), int64(raw.Len())) > limit {
		return nil, &fs.PathError{Op: "read", Path: name, Err: fmt.Errorf("the file is longer than the limit of %d bytes", limit)}
	}
	text, err := Decode(raw.Bytes())
	if err != nil {
		return nil, &fs.PathError{Op: "read", Path: name, Err: err}
	}
	return text, nil
}

// Decode turns UTF-8 or UTF-16 into UTF-8 with no byte order mark and with LF
// for each CRLF or CR. UTF-16 without a mark must begin with an ASCII
// character, as JSON does. The result may share raw's memory.
func Decode(raw []byte) (text []byte, err error) {
	starts := func(prefix string) bool { return bytes.HasPrefix(raw, []byte(prefix)) }
	switch {
	case starts("\xff\xfe\x00\x00"), starts("\x00\x00\xfe\xff"):
		err = errors.New("the text is UTF-32; save it as UTF-8")
	case starts("\xff\xfe"), len(raw) >= 2 && raw[0] != 0 && raw[1] == 0:
		text, err = fromUTF16(raw, binary.LittleEndian)
	case starts("\xfe\xff"), len(raw) >= 2 && raw[0] == 0 && raw[1] != 0:
		text, err = fromUTF16(raw, binary.BigEndian)
	default:
		text = raw
	}
	if err != nil {
		return nil, err
	}
	text = bytes.TrimLeft(text, "\ufeff")
	if bytes.IndexByte(text, '\r') >= 0 {
		text = bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n"))
		text = bytes.ReplaceAll(text, []byte("\r"), []byte("\n"))
	}
	if !utf8.Valid(text) {
		number := 0
		for line := range bytes.Lines(text) {
			if number++; !utf8.Valid(line) {
				break
			}
		}
		return nil, fmt.Errorf("line %d is not valid UTF-8; save the file as UTF-8", number)
	}
	return text, nil
}

func fromUTF16(raw []byte, order binary.ByteOrder) ([]byte, error) {
	if len(raw)%2 != 0 {
		return nil, errors.New("the UTF-16 text ends in the middle of a character")
	}
	text := make([]byte, 0, len(raw)/2)
	for i := 0; i < len(raw); i += 2 {
		r := rune(order.Uint16(raw[i:]))
		if utf16.IsSurrogate(r) {
			var second rune
			if i += 2; i < len(raw) {
				second = rune(order.Uint16(raw[i:]))
			}
			if r = utf16.DecodeRune(r, second); r == utf8.RuneError {
				return nil, fmt.Errorf("the UTF-16 text has half a character at byte %d", i-2)
			}
		}
		text = utf8.AppendRune(text, r)
	}
	return text, nil
}
