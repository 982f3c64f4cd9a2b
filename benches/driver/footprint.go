package main

import (
	"bufio"
	"encoding/json"
	"log"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"podherd.dev/benches/pods"
)

const (
	stock    = "client-go " + pods.Stock
	http1    = "client-go " + pods.HTTP1
	stripped = "client-go " + pods.Stripped
	paged    = "client-go " + pods.Paged
	python   = "Python"

	livesPerSecond = 10
	burstWriters   = 2
)

// follower is a contender that has synced, and goes on watching.
type follower struct {
	process
	stop func()
	// startCPU is what a peer used before its first request. podherd gets no such allowance.
	startCPU float64
	// endings waits for the next round of deletions, and returns the exit code of each pod that was seen to end.
	endings func() map[string]int32
}

// footprint measures the first sync of each contender alone, and then all of them under the same churn and burst.
func footprint(c *cluster) {
	contenders, lives := []string{podherd, stock, http1, stripped, paged, python}, *podCount/10
	c.addNodes()
	c.seed(*podCount, running)

	syncTime, syncCPU, peak := figures{}, figures{}, figures{}
	followers := map[string]follower{}
	for round := 1; round <= *repeats; round++ {
		for _, name := range contenders {
			if name == python && round < *repeats {
				continue // It takes longer than all the others together.
			}
			f := follow(c, name, lives)
			took := time.Since(f.began)
			perPod := (f.settledCPU() - f.startCPU) / float64(*podCount)
			log.Printf("sync   %-20s %6.2f s %7.1f µs a pod %6.1f MiB", name, took.Seconds(), perPod, f.peakMiB())
			syncTime.add(name, took.Seconds())
			syncCPU.add(name, perPod)
			if followers[name] = f; round < *repeats {
				f.stop()
			}
		}
	}

	written := map[string]int32{}
	// cpuPerEvent has play take the next pods through their lives.
	cpuPerEvent := func(phase string, play func(first int)) figures {
		first, events := *podCount+len(written), float64(lives*eventsPerLife)
		for number := first; number < first+lives; number++ {
			written[podName(number)] = exitCode(number)
		}
		reader, before, used := c.startReader(), map[string]float64{}, figures{}
		for name, f := range followers {
			before[name] = f.cpu()
		}
		began := time.Now()
		play(first)
		log.Printf("%s  %.0f events, %.0f a second", phase, events, events/time.Since(began).Seconds())
		for _, name := range contenders {
			if seen := followers[name].endings(); !maps.Equal(seen, written) {
				log.Fatalf("%s saw %d endings, which are not the %d that were written", name, len(seen), len(written))
			}
			used.add(name, (followers[name].settledCPU()-before[name])/events)
			log.Printf("%s  %-20s %d endings %7.1f µs an event", phase, name, lives, used.median(name))
		}
		used.add(curl, reader.finish(events*float64(len(c.trace[created])))/events)
		return used
	}
	churnCPU := cpuPerEvent("churn", func(first int) {
		paced(lives, time.Second/livesPerSecond, func(life int) { c.live(first+life, 210*time.Millisecond) })
	})
	burstCPU := cpuPerEvent("burst", func(first int) {
		paced(burstWriters, 0, func(writer int) {
			for life := writer; life < lives; life += burstWriters {
				c.rush(first + life)
			}
		})
	})
	for name, f := range followers {
		peak.add(name, f.peakMiB())
		f.stop()
	}

	syncCPU.compare("CPU a pod at the first sync", "%.0f µs", syncCPU.best(stock, http1, stripped, paged), 0.25)
	syncCPU.compare("CPU a pod at the first sync", "%.0f µs", python, 0.025)
	compareEvents := func(measure string, used figures) {
		used.compare(measure, "%.0f µs", used.best(stock, http1, stripped, paged), 0.25)
		used.compare(measure, "%.0f µs", python, 0.025)
		used.compare(measure, "%.0f µs", curl, noTarget)
	}
	compareEvents("CPU an event under churn", churnCPU)
	compareEvents("CPU an event in a burst", burstCPU)
	peak.compare("peak memory", "%.0f MiB", stock, 0.1)
	peak.compare("peak memory", "%.0f MiB", peak.best(stripped, paged), 1)
	peak.compare("peak memory", "%.0f MiB", python, noTarget)
	syncTime.compare("time to synced", "%.2f s", syncTime.best(stock, http1, stripped, paged), 1)
}

func follow(c *cluster, name string, deletions int) follower {
	counts := []string{strconv.Itoa(*podCount), strconv.Itoa(deletions)}
	switch name {
	case podherd:
		return followPodherd(c, deletions)
	case python:
		return followPeer(name, "venv/bin/python", append([]string{"benches/watcher.py"}, counts...))
	default:
		return followPeer(name, "clientgo", append([]string{strings.TrimPrefix(name, "client-go ")}, counts...))
	}
}

func followPodherd(c *cluster, deletions int) follower {
	s := startPodherd(c.kubeconfig)
	endings, gone, done := map[string]int32{}, map[string]bool{}, make(chan map[string]int32, 1)
	s.mustSubscribe(*podCount, func(t task) {
		if code, ok := t.ending(); ok {
			endings[t.name] = code
		}
		if t.gone && !gone[t.name] {
			if gone[t.name] = true; len(gone)%deletions == 0 {
				done <- maps.Clone(endings)
			}
		}
	})
	return follower{s.process, s.stop, 0, func() map[string]int32 { return receive(done, "podherd's last deletion") }}
}

func followPeer(name, program string, arguments []string) follower {
	command := exec.Command(filepath.Join(*work, program), arguments...)
	command.Stderr = os.Stderr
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
