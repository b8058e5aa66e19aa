package dsconfig

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/hjson/hjson-go/v4"
)

const maxRescan = 1 << 28 // bytes; see checkLines

var (
	// An escaped backslash is matched too, so that it starts no escape.
	surrogatePair = regexp.MustCompile(`\\\\|\\u[dD][89abAB][[:xdigit:]]{2}\\u[dD][c-fC-F][[:xdigit:]]{2}`)

	// The parser's errors are only text.
	parserPosition  = regexp.MustCompile(`(?s)^(.*?) at line (\d+),(\d+) >>> `)
	parserDuplicate = regexp.MustCompile(`(?s)^Found duplicate values .*\) for key '(.*)'$`)
)

// parseHjson parses UTF-8 text whose top level is an object. Numbers stay
// json.Numbers, so that large ones are exact. The parser bounds the nesting.
func parseHjson(text []byte) (*hjson.OrderedMap, error) {
	if bytes.HasPrefix(bytes.TrimSpace(text), []byte("```")) {
		return nil, errors.New("the text is inside a Markdown fence; remove the lines that start with ```")
	}
	if err := checkLines(text); err != nil {
		return nil, err
	}
	// The parser miscounts positions unless the first byte is a blank, and
	// decodes the halves of a surrogate pair apart.
	text = append([]byte{' '}, surrogatePair.ReplaceAllFunc(text, joinSurrogates)...)
	tree := hjson.NewOrderedMap()
	if err := hjson.UnmarshalWithOptions(text, tree, hjson.DecoderOptions{UseJSONNumber: true, DisallowDuplicateKeys: true}); err != nil {
		return nil, explainSyntax(err)
	}
	if tree.Len() == 0 && !bytes.Contains(text, []byte("{")) {
		return nil, errors.New("the text is empty; write {} for the defaults")
	}
	return tree, nil
}

// checkLines refuses what the parser would get wrong or be slow at. It takes a
// NUL for the end of the text, and outside strict JSON it may go over a line
// again at each punctuation mark.
func checkLines(text []byte) error {
	strict := json.Valid(text)
	var number, rescan int64
	for line := range bytes.Lines(text) {
		number++
		for _, c := range line {
			if c == 0 {
				return fmt.Errorf("line %d has a NUL byte; the file is damaged or is not text", number)
			}
			if !strict && strings.IndexByte(",}]#/'", c) >= 0 {
				rescan += int64(len(line))
			}
		}
		if rescan > maxRescan {
			return fmt.Errorf("line %d is too long, or nested too deeply, for text that is not strict JSON", number)
		}
	}
	return nil
}

func joinSurrogates(escape []byte) []byte {
	var char string
	if len(escape) == len(`\\`) || json.Unmarshal(fmt.Appendf(nil, `"%s"`, escape), &char) != nil {
		return escape
	}
	return []byte(char)
}

// explainSyntax rewrites an error of the parser, which may hold Go values and
// any amount of the input, as one short line.
func explainSyntax(err error) error {
	message, line, place := err.Error(), "", ""
	if m := parserPosition.FindStringSubmatch(message); m != nil {
		message, line, place = m[1], ", at or before line "+m[2], fmt.Sprintf("line %s, column %s: ", m[2], m[3])
	}
	if m := parserDuplicate.FindStringSubmatch(message); m != nil {
		return fmt.Errorf("duplicate key %s: it is given twice in one object%s", Describe(m[1]), line)
	}
	switch {
	case strings.HasPrefix(message, "Cannot unmarshal into"):
		message = `the text is not a JSON object such as {"aio": {}}`
	case strings.HasPrefix(message, "Exceeded max depth"):
		message = "the text is nested too deeply"
	case strings.HasPrefix(message, "End of input"):
		message += "; note that a word without quotes, such as True, takes in the rest of its line"
	case message == "Bad string":
		message = "the text ends inside a string"
	}
	quoted := strconv.Quote(fmt.Sprintf("%.200s", message))
	return errors.New(place + strings.NewReplacer(`\"`, `"`, `\\`, `\`).Replace(quoted[1:len(quoted)-1]))
}
