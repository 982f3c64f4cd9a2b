package main

import (
	"context"
	"log"
	"strconv"
	"strings"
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
)

// latency times a status write from just before its request to each handler. The contenders take
// turns, so that podherd's subscribers never take CPU from the informer.
func latency(c *cluster) {
	c.addNodes()
	starts, endings := figures{}, figures{}
	for range *repeats {
		for _, name := range []string{direct, podherd} {
			c.seed(latencyPods, initialized)
			clock := new(stopwatch)
			handlers, stop := 1, func() {}
			if name == podherd {
				s := startPodherd(c.kubeconfig)
				handlers, stop = latencySubscribers, s.stop
				for range handlers {
					s.mustSubscribe(latencyPods, clock.subscriber())
				}
			} else {
				stop = clock.inform(c)
			}
			start := clock.time(c, latencyPods, running, handlers)
			ending := clock.time(c, latencyPods, exited, handlers)
			stop()
			log.Printf("%-20s start p50 %5.1f p99 %5.1f ms, ending p50 %5.1f p99 %5.1f ms", name,
				quantile(start, 0.5), quantile(start, 0.99), quantile(ending, 0.5), quantile(ending, 0.99))
			starts.add(name, quantile(start, 0.99))
			endings.add(name, quantile(ending, 0.99))
		}
	}
	starts.compare("write to each of 100 subscribers, p99", "%.1f ms", direct, 2)
	endings.compare("the same for an ending, which waits for the disk", "%.1f ms", direct, 2)
}

// stopwatch times the writes of one stage after another.
type stopwatch struct {
	lock    sync.Mutex
	stage   stage
	sent    map[int]time.Time
	samples []float64
	missing atomic.Int64
}

// time writes a stage to the first count pods, and returns the milliseconds to every handler.
func (w *stopwatch) time(c *cluster, count int, at stage, handlers int) []float64 {
	w.lock.Lock()
	w.stage, w.sent, w.samples = at, map[int]time.Time{}, make([]float64, 0, count*handlers)
	w.lock.Unlock()
	w.missing.Store(int64(count * handlers))
	paced(count, writeInterval, func(number int) {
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
func (w *stopwatch) handler() func(name string, at stage, code int32) {
	seen := map[int]stage{}
	return func(name string, at stage, code int32) {
		now, number := time.Now(), must(strconv.Atoi(strings.TrimPrefix(name, namePrefix)))
		if at == exited && code != exitCode(number) {
			log.Fatalf("%s was seen to exit %d, not %d", name, code, exitCode(number))
		}
		w.lock.Lock()
		defer w.lock.Unlock()
		if at == w.stage && seen[number] != at {
			seen[number] = at
			w.samples = append(w.samples, now.Sub(w.sent[number]).Seconds()*1e3)
			w.missing.Add(-1)
		}
	}
}

func (w *stopwatch) subscriber() func(task) {
	saw := w.handler()
	return func(t task) {
		if code, ok := t.ending(); ok {
			saw(t.name, exited, code)
		} else if t.state == stateRunning {
			saw(t.name, running, 0)
		}
	}
}

func (w *stopwatch) inform(c *cluster) (stop func()) {
	saw := w.handler()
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
