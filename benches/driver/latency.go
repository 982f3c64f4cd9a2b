package main

import (
	"context"
	"fmt"
	"log"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"

	"podherd.dev/benches/pods"
)

const (
	latencyPods        = 400
	latencySubscribers = 100
	writeInterval      = 20 * time.Millisecond
	direct             = "one direct informer"
	sameWrites         = "an informer on the same writes"
	withInformer       = "podherd beside it"
)

// latency times a status write from just before its request to each handler. The informer and podherd take
// turns, so that podherd's subscribers never take CPU from it. In a last turn both watch the same writes,
// and so share the API server's own delays. That turn has no target, since the subscribers slow the informer.
func latency(c *cluster) {
	c.addNodes()
	p50, p99 := map[stage]figures{running: {}, exited: {}}, map[stage]figures{running: {}, exited: {}}
	turns := append(slices.Repeat([][]string{{direct}, {podherd}}, *repeats), []string{sameWrites, withInformer})
	for _, turn := range turns {
		c.seed(latencyPods, initialized)
		clock, stops := &stopwatch{pods: latencyPods, interval: writeInterval}, []func(){}
		for _, name := range turn {
			if name == direct || name == sameWrites {
				stops = append(stops, clock.inform(c, name))
			} else {
				s := startPodherd(c.kubeconfig)
				clock.subscribe(s, name, latencySubscribers)
				stops = append(stops, s.stop)
			}
		}
		for _, at := range []stage{running, exited} {
			for name, samples := range clock.time(c, at) {
				p50[at].add(name, quantile(samples, 0.5))
				p99[at].add(name, quantile(samples, 0.99))
				log.Printf("%-32s %-6s p50 %5.1f p99 %5.1f ms", name, changeName[at], quantile(samples, 0.5), quantile(samples, 0.99))
			}
		}
		for _, stop := range stops {
			stop()
		}
	}
	for _, at := range []stage{running, exited} {
		measure := changeName[at] + ", write to each of 100 subscribers"
		p99[at].compare(measure+", p99", "%.1f ms", direct, map[stage]float64{running: 1.5, exited: 2}[at])
		report(measure+", p99, in one turn", "%.1f ms", p99[at].median(withInformer), p99[at].median(sameWrites), sameWrites, noTarget)
		p50[at].compare(measure+", p50", "%.1f ms", direct, noTarget)
	}
}

// replicas times endings as latency does, with the subscribers spread over two podherds that share a PostgreSQL.
func replicas(c *cluster) {
	const count = 2
	c.addNodes()
	database := startPostgres()
	defer database.stop()
	p50, p99 := figures{}, figures{}
	for round := range *repeats {
		for _, name := range []string{direct, podherd} {
			clock, stops := &stopwatch{pods: scaled(latencyPods), interval: writeInterval}, []func(){}
			c.seed(clock.pods, running)
			if name == direct {
				stops = append(stops, clock.inform(c, name))
			} else {
				// The pods have the same UIDs in every round, so a used database would have their verdicts.
				store := database.create(fmt.Sprint("round", round))
				for replica := range count {
					s := setup{kubeconfig: c.kubeconfig, store: store, replica: replica}.start()
					clock.subscribe(s, name, latencySubscribers/count)
					s.calm()
					stops = append(stops, s.stop)
				}
			}
			samples := clock.time(c, exited)[name]
			p50.add(name, quantile(samples, 0.5))
			p99.add(name, quantile(samples, 0.99))
			log.Printf("%-20s %5d arrivals, p50 %5.1f p99 %5.1f ms", name, len(samples), quantile(samples, 0.5), quantile(samples, 0.99))
			for _, stop := range stops {
				stop()
			}
		}
	}
	const measure = "ending, write to each of 100 subscribers, PostgreSQL and two replicas"
	p99.compare(measure+", p99", "%.1f ms", direct, 2)
	p50.compare(measure+", p50", "%.1f ms", direct, noTarget)
}

var changeName = map[stage]string{running: "start", exited: "ending"}

// stopwatch times the writes of one stage after another.
type stopwatch struct {
	pods     int
	interval time.Duration
	lock     sync.Mutex
	handlers int
	stage    stage
	sent     map[int]time.Time
	samples  figures
	missing  atomic.Int64
}

// time writes a stage to every pod, and returns the milliseconds to every handler.
func (w *stopwatch) time(c *cluster, at stage) figures {
	w.lock.Lock()
	w.stage, w.sent, w.samples = at, map[int]time.Time{}, figures{}
	w.lock.Unlock()
	w.missing.Store(int64(w.pods * w.handlers))
	paced(w.pods, w.interval, func(number int) {
		write := c.statusWrite(number, at)
		w.lock.Lock()
		w.sent[number] = time.Now()
		w.lock.Unlock()
		do(write)
	})
	poll("every handler to see every write", 10*time.Millisecond, func() bool { return w.missing.Load() == 0 })
	return w.samples
}

// handler returns the function by which one handler says what it saw. Only its first sight counts.
func (w *stopwatch) handler(contender string) func(name string, at stage, code int32) {
	w.handlers++
	seen := map[int]stage{}
	return func(name string, at stage, code int32) {
		now, number := time.Now(), podNumber(name)
		if at == exited && code != exitCode(number) {
			log.Fatalf("%s was seen to exit %d, not %d", name, code, exitCode(number))
		}
		w.lock.Lock()
		defer w.lock.Unlock()
		if at == w.stage && seen[number] != at {
			seen[number] = at
			w.samples.add(contender, now.Sub(w.sent[number]).Seconds()*1e3)
			w.missing.Add(-1)
		}
	}
}

func (w *stopwatch) subscribe(s *server, contender string, subscribers int) {
	for range subscribers {
		saw := w.handler(contender)
		s.mustSubscribe(w.pods, func(t task) {
			if code, ok := t.ending(); ok {
				saw(t.name, exited, code)
			} else if t.state == stateRunning {
				saw(t.name, running, 0)
			}
		})
	}
}

func (w *stopwatch) inform(c *cluster, contender string) (stop func()) {
	saw := w.handler(contender)
	ctx, stop := context.WithCancel(ctx)
	check(pods.Inform(ctx, must(pods.Client(c.config, pods.HTTP1)), pods.HTTP1, func(pod *corev1.Pod, _ bool) {
		if main := pods.Main(pod); main.Terminated != nil {
			saw(pod.Name, exited, main.Terminated.ExitCode)
		} else if main.Running != nil {
			saw(pod.Name, running, 0)
		}
	}))
	return stop
}
