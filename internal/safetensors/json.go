package safetensors

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// A cursor walks JSON that package json has found valid. Decoding with that
// package would hide duplicate keys, match fields in any case, replace broken
// characters, and build all of a huge value before a limit could refuse it.
type cursor struct{ rest []byte }

// errCutShort is the syntax error of text that ends too early.
var errCutShort = errors.New("the JSON ends too early")

func newCursor(text []byte) (*cursor, error) {
	if !utf8.Valid(text) {
		return nil, errors.New("not valid UTF-8")
	}
	if json.Valid(text) {
		return &cursor{text}, nil
	}
	err := json.Unmarshal(text, new(struct{}))
	if e, ok := errors.AsType[*json.SyntaxError](err); ok {
		if strings.HasPrefix(e.Error(), "unexpected end") {
			return nil, errCutShort
		}
		line := 1 + bytes.Count(text[:max(e.Offset-1, 0)], []byte("\n"))
		return nil, fmt.Errorf("not valid JSON at line %d, byte %d: %w", line, e.Offset, err)
	}
	return nil, fmt.Errorf("not valid JSON: %w", err)
}

// peek returns the first byte of the next value or closing bracket. In valid
// JSON the separators carry no information.
func (c *cursor) peek() byte {
	for i, b := range c.rest {
		if b > ' ' && b != ',' && b != ':' {
			c.rest = c.rest[i:]
			return b
		}
	}
	return 0
}

// token takes one bracket, string, number or literal.
func (c *cursor) token() []byte {
	n := 1
	switch c.peek() {
	case '{', '}', '[', ']':
	case '"':
		for ; c.rest[n] != '"'; n++ {
			if c.rest[n] == '\\' {
				n++
			}
		}
		n++
	default:
		for n < len(c.rest) && c.rest[n] > ' ' && c.rest[n] != ',' && c.rest[n] != ']' && c.rest[n] != '}' {
			n++
		}
	}
	token := c.rest[:n]
	c.rest = c.rest[n:]
	return token
}

// skip takes one value of any kind.
func (c *cursor) skip() {
	for depth := 0; ; {
		switch c.token()[0] {
		case '{', '[':
			depth++
		case '}', ']':
			depth--
		}
		if depth == 0 {
			return
		}
	}
}

func (c *cursor) unexpected(want string) error {
	var found string
	switch token := c.token(); token[0] {
	case '{':
		found = "an object"
	case '[':
		found = "a list"
	case '"':
		found = "a string"
	default:
		found = string(token[:min(len(token), 40)])
	}
	return fmt.Errorf("want %s, found %s", want, found)
}

// object calls member for each key. It must take the key's value.
func (c *cursor) object(member func(key string) error) error {
	if c.peek() != '{' {
		return c.unexpected("an object")
	}
	for c.token(); c.peek() != '}'; {
		key, err := c.text()
		if err == nil {
			err = member(key)
		}
		if err != nil {
			return err
		}
	}
	c.token()
	return nil
}

func (c *cursor) text() (s string, err error) {
	if c.peek() != '"' {
		return "", c.unexpected("a string")
	}
	token := c.token()
	if bytes.IndexByte(token, '\\') < 0 {
		return string(token[1 : len(token)-1]), nil
	}
	if hasLoneSurrogate(token) {
		return "", fmt.Errorf("string %.80q has half a surrogate pair", token[1:len(token)-1])
	}
	var unquoted string
	err = json.Unmarshal(token, &unquoted)
	return unquoted, err
}

func hasLoneSurrogate(token []byte) bool {
	escaped := func(i int) rune {
		if token[i] != '\\' || token[i+1] != 'u' {
			return 0
		}
		r, _ := strconv.ParseUint(string(token[i+2:i+6]), 16, 16) // valid JSON has four digits here
		return rune(r)
	}
	for i := 0; i < len(token); i++ {
		if token[i] != '\\' {
			continue
		}
		if r := escaped(i); utf16.IsSurrogate(r) {
			if i += 6; utf16.DecodeRune(r, escaped(i)) == utf8.RuneError {
				return true
			}
		}
		i++
	}
	return false
}

// counts appends a list of whole numbers to dst, within dst's capacity.
func (c *cursor) counts(dst []int64) ([]int64, error) {
	if c.peek() != '[' {
		return nil, c.unexpected("a list")
	}
	for c.token(); c.peek() != ']'; {
		if len(dst) == cap(dst) {
			return nil, fmt.Errorf("more than the limit of %d numbers", cap(dst))
		}
		before := *c
		token := c.token()
		n, err := strconv.ParseUint(string(token[:min(len(token), 20)]), 10, 63)
		if err != nil {
			return nil, before.unexpected("a whole number from 0 to 2^63-1")
		}
		dst = append(dst, int64(n))
	}
	c.token()
	return dst, nil
}
