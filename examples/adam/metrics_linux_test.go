package main

import (
	"bufio"
	"io"
	"math"
	"net/http"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"
)

func TestSplitNamesTheLargestPart(t *testing.T) {
	const ms = time.Millisecond
	for want, s := range map[string]split{
		"disk 50%, budget 10%, arithmetic 20%, checksums 5%, commits 3%, other 12%; the bottleneck is the disk": {100 * ms, 50 * ms, 10 * ms, 20 * ms, 5 * ms, 3 * ms},
		"the budget, so raise --budget":        {total: 100 * ms, disk: 40 * ms, budget: 41 * ms},
		"is the arithmetic":                    {total: 100 * ms, arithmetic: 90 * ms},
		"is the checksums":                     {total: 100 * ms, checksums: 90 * ms},
		"is the commits":                       {total: 100 * ms, commits: 90 * ms},
		"other work, such as growing the file": {total: 100 * ms, disk: 40 * ms},
	} {
		if got := s.String(); !strings.HasSuffix(got, want) || !strings.HasPrefix(got, "the steps took 100ms: ") {
			t.Errorf("got %q, want %q at its end", got, want)
		}
	}
}

func TestLastNoteSplitsTheTime(t *testing.T) {
	dir := t.TempDir()
	notes := succeed(t, dir, "--params 300K --steps 3 --store s").notes
	m := regexp.MustCompile(`disk (\d+)%, budget (\d+)%, arithmetic (\d+)%, checksums (\d+)%, commits (\d+)%, other (\d+)%; the bottleneck is .*\n$`).FindStringSubmatch(notes)
	if m == nil {
		t.Fatalf("the notes are:\n%s", notes)
	}
	var sum float64
	for _, share := range m[1:] {
		percent, err := strconv.ParseFloat(share, 64)
		must(t, err)
		sum += percent
	}
	if math.Abs(sum-100) > 3 || m[6] == "100" { // six numbers, each rounded
		t.Errorf("the shares add up to %v%% in %s", sum, m[0])
	}
	if notes = succeed(t, dir, "--params 300K --steps 3 --store s").notes; strings.Contains(notes, "bottleneck") {
		t.Errorf("a run without steps says:\n%s", notes)
	}
}

func TestParseAddress(t *testing.T) {
	for text, want := range map[string]string{
		"9464": "127.0.0.1:9464", ":0": "127.0.0.1:0", "0.0.0.0:80": "0.0.0.0:80", "[::1]:9464": "[::1]:9464", "localhost:1": "localhost:1",
		"": "", "localhost": "", "65536": "", "-1": "", "::1": "", "http://localhost:9464": "", "localhost:": "",
	} {
		if got, err := parseAddress(text); got != want || (err == nil) != (want != "") {
			t.Errorf("%q gives %q and %v, want %q", text, got, err, want)
		}
	}
}

func TestMetricsAreServedOnLoopback(t *testing.T) {
	dir := t.TempDir()
	cmd := command(t, dir, "--params 1000 --steps 1000000000 --store s --metrics 0")
	output, err := cmd.StdoutPipe()
	must(t, err)
	cmd.Stderr = cmd.Stdout
	must(t, cmd.Start())
	defer func() { _, _ = cmd.Process.Kill(), cmd.Wait() }()
	var port string
	for lines := bufio.NewScanner(output); lines.Scan() && !strings.HasPrefix(lines.Text(), "step 1 "); {
		if m := regexp.MustCompile(`http://127\.0\.0\.1:(\d+)/metrics$`).FindStringSubmatch(lines.Text()); m != nil {
			port = m[1]
		}
	}
	if port == "" {
		t.Fatal("it names no address on loopback")
	}

	client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}} // without a proxy
	answer, err := client.Get("http://127.0.0.1:" + port + "/metrics")
	must(t, err)
	defer answer.Body.Close()
	page, err := io.ReadAll(answer.Body)
	must(t, err)
	for _, name := range []string{"optimizer_steps_total", "store_last_commit_timestamp_seconds", "store_member_written_bytes_total", "engine_ops_total"} {
		if !regexp.MustCompile(`(?m)^nvmeaio_` + name + `\{.*\} [1-9]`).Match(page) {
			t.Errorf("%s is missing or zero in:\n%s", name, page)
		}
	}
	// The library does not see the forward and backward passes, so only this metric has them.
	for _, p := range (split{}).parts() {
		m := regexp.MustCompile(`(?m)^adam_step_time_seconds_total\{activity="` + p.name + `"\} (.*)$`).FindSubmatch(page)
		if m == nil {
			t.Fatalf("the time of %s is missing in:\n%s", p.name, page)
		}
		got, err := strconv.ParseFloat(string(m[1]), 64)
		if must(t, err); got <= 0 && (p.name == "arithmetic" || p.name == "commits") {
			t.Errorf("%s has %v seconds", p.name, got)
		}
	}

	refuse(t, dir, "--store other --metrics "+port, "address already in use")
	if _, err := os.Stat(dir + "/other"); err == nil {
		t.Error("a refused run has made its store")
	}
	refuse(t, dir, "--in-memory --metrics 0", "cannot go with --metrics")
}
