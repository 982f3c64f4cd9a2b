package main

import (
	"bytes"
	"io"
	"log"
	"os/exec"
	"time"
)

// enoughTime ends the repeats of a slow command early.
const enoughTime = 4 * time.Second

// runTo fails unless the command succeeds. It returns the time that it took and its CPU, in milliseconds.
func runTo(output io.Writer, words ...string) (took, cpu float64) {
	var errors bytes.Buffer
	command := exec.Command(words[0], words[1:]...)
	command.Stdout, command.Stderr = output, &errors
	p := start(command)
	defer time.AfterFunc(*patience, func() { _ = p.Process.Kill() }).Stop()
	if err := p.Wait(); err != nil {
		log.Fatalf("%s: %v\n%s", words, err, &errors)
	}
	return milliseconds(time.Since(p.began)), milliseconds(p.ProcessState.UserTime() + p.ProcessState.SystemTime())
}

func runCommand(words ...string) { runTo(io.Discard, words...) }

func milliseconds(time time.Duration) float64 { return time.Seconds() * 1e3 }

// timing is the median cost of a command in milliseconds.
type timing struct{ took, cpu float64 }

// timeCommand requires that the output has a text at least that many times.
func timeCommand(words []string, text string, times int) timing {
	var took, cpu []float64
	var output bytes.Buffer
	for began := time.Now(); len(took) < *repeats && time.Since(began) < enoughTime; {
		output.Reset()
		oneTook, oneCPU := runTo(&output, words...)
		took, cpu = append(took, oneTook), append(cpu, oneCPU)
	}
	if found := bytes.Count(output.Bytes(), []byte(text)); found < times {
		log.Fatalf("%s printed %q %d times, not %d", words, text, found, times)
	}
	log.Printf("%s: %.0f ms, %.0f ms of CPU, %d KiB", words, took, cpu, output.Len()/1024)
	return timing{quantile(took, 0.5), quantile(cpu, 0.5)}
}

func (s *server) cli(arguments ...string) []string {
	return append(append([]string{*podherdBin}, arguments...), "--server", s.address)
}

func (c *cluster) kubectl(arguments ...string) []string {
	return append([]string{"kubectl", "--kubeconfig", c.kubeconfig, "--cache-dir", clusterFile("kubectl-cache")}, arguments...)
}
