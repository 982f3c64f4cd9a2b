package main

import (
	"bufio"
	"encoding/json"
	"iter"
	"log"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"

	"podherd.dev/benches/pods"
)

const (
	stock    = "client-go " + pods.Stock
	http1    = "client-go " + pods.HTTP1
	stripped = "client-go " + pods.Stripped
	paged    = "client-go " + pods.Paged
	python   = "Python"
)

var contenders = []string{podherd, stock, http1, stripped, paged, python}

// turns yields each contender once a round, and whether that round is the last.
func turns() iter.Seq2[string, bool] {
	return func(yield func(name string, isLast bool) bool) {
		for round := 1; round <= *repeats; round++ {
			for _, name := range contenders {
				if name == python && round < *repeats {
					continue // It takes longer than all the others together.
				}
				if !yield(name, round == *repeats) {
					return
				}
			}
		}
	}
}

func (f figures) bestInformer() string { return f.best(stock, http1, stripped, paged) }

// compareCPU holds microseconds against the best informer's, which has the target, and against Python's.
func (f figures) compareCPU(measure string, atMost float64) {
	f.compare(measure, "%.0f µs", f.bestInformer(), atMost)
	f.compare(measure, "%.0f µs", python, noTarget)
}

// follower is a contender that has synced, and goes on watching.
type follower struct {
	process
	stop func()
	// startCPU is what a peer used before its first request. podherd gets no such allowance.
	startCPU float64
	// endings waits for the last deletion, and returns the exit code of each pod that was seen to end.
	endings func() map[string]int32
}

// mustSeeEndings waits out the lives of the pods with these numbers.
func (f follower) mustSeeEndings(name string, first, lives int) {
	written := map[string]int32{}
	for number := first; number < first+lives; number++ {
		written[podName(number)] = exitCode(number)
	}
	if seen := f.endings(); !maps.Equal(seen, written) {
		log.Fatalf("%s saw %d endings, which are not the %d that were written", name, len(seen), lives)
	}
}

func follow(c *cluster, name string, standing, deletions int) follower {
	counts := []string{strconv.Itoa(standing), strconv.Itoa(deletions)}
	switch name {
	case podherd:
		return startPodherd(c.kubeconfig).follow(standing, deletions)
	case python:
		return followPeer(c, name, "venv/bin/python", append([]string{"benches/watcher.py"}, counts...))
	default:
		return followPeer(c, name, "clientgo", append([]string{strings.TrimPrefix(name, "client-go ")}, counts...))
	}
}

func (s *server) follow(tasks, deletions int) follower {
	endings, gone, done := map[string]int32{}, map[string]bool{}, make(chan map[string]int32, 1)
	s.mustSubscribe(tasks, func(t task) {
		if code, ok := t.ending(); ok {
			endings[t.name] = code
		}
		if t.gone && !gone[t.name] {
			if gone[t.name] = true; len(gone) == deletions {
				done <- maps.Clone(endings)
			}
		}
	})
	return follower{s.process, s.stop, 0, func() map[string]int32 { return receive(done, "podherd to show the last deletion") }}
}

func followPeer(c *cluster, name, program string, arguments []string) follower {
	command := exec.Command(filepath.Join(*work, program), arguments...)
	command.Stderr = os.Stderr
	command.Env = append(os.Environ(), "KUBECONFIG="+c.kubeconfig, "PODHERD_TEST_KUBECONFIG="+c.kubeconfig)
	output, lines := bufio.NewReader(must(command.StdoutPipe())), make(chan string, 3)
	p := start(command)
	go func() {
		defer close(lines)
		for line, err := output.ReadString('\n'); err == nil; line, err = output.ReadString('\n') {
			lines <- line
		}
	}()
	expect := func(word string) string {
		rest, ok := strings.CutPrefix(receive(lines, name+" to have "+word), word)
		if !ok {
			log.Fatalf("%s printed %q, not %q", name, rest, word)
		}
		return rest
	}

	expect("started")
	startCPU := p.cpu()
	expect("synced")
	return follower{p, p.stop, startCPU, func() (endings map[string]int32) {
		check(json.Unmarshal([]byte(expect("ended")), &endings))
		return endings
	}}
}
