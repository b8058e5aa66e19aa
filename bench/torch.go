package bench

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"
)

//go:embed torch_adamw.py
var torchScript string

// torchAdamW is a side that runs PyTorch's fused AdamW on one thread. Its Python
// lasts until the row ends, and sleeps during the other side's turns.
func (r *rig) torchAdamW(name string, elements int) side {
	args := []string{"-c", torchScript, fmt.Sprint(elements)}
	for _, v := range []float64{adamW.LR, adamW.Beta1, adamW.Beta2, adamW.Eps, adamW.WeightDecay} {
		args = append(args, unrounded(v))
	}
	ctx, kill := context.WithCancel(r.ctx)
	r.cleanup(func() error { kill(); return nil })
	cmd := exec.CommandContext(ctx, r.python, args...)
	// PYTHONSAFEPATH keeps the files of the current folder from being imported.
	cmd.Env = append(os.Environ(), "OMP_NUM_THREADS=1", "PYTHONSAFEPATH=1")
	cmd.WaitDelay = time.Second
	ownProcessGroup(cmd)
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	requests, inErr := cmd.StdinPipe()
	stdout, outErr := cmd.StdoutPipe()
	err := cmp.Or(inErr, outErr)
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return unavailable(name, err.Error())
	}
	// stop returns Python's last line of errors, which names the exception if there was one.
	stop := func() string {
		kill()
		_ = cmd.Wait() // it was killed, or has failed and said why
		text := strings.TrimSpace(stderr.String())
		return text[strings.LastIndexByte(text, '\n')+1:]
	}
	r.cleanup(func() error { stop(); return nil })

	replies := bufio.NewScanner(stdout)
	step := func(s *sample) error {
		_, _ = fmt.Fprintln(requests) // if Python has ended, there is no reply either
		var wall, cpu time.Duration
		for replies.Scan() {
			if _, err := fmt.Sscanf(replies.Text(), "step %d %d", &wall, &cpu); err == nil {
				s.elapsed, s.cpu, s.ops = s.elapsed+wall, s.cpu+cpu, s.ops+int64(elements)
				return nil
			}
		}
		return cmp.Or(r.ctx.Err(), error(skip(fmt.Sprintf("%q ended without a result: %q", r.python, stop()))))
	}
	return side{name: name, run: func() (s sample, err error) {
		for err = step(&s); err == nil && s.elapsed < r.minSample; {
			err = step(&s)
		}
		return s, err
	}}
}
