package main

import (
	"bufio"
	"context"
	"encoding/binary"
	"io"
	"log"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"

	"podherd.dev/benches/pods"
)

const (
	fanoutSubscribers = 1000
	fanoutInterval    = 100 * time.Millisecond
	apiServer         = "kube-apiserver"
	directWatches     = "the API server, to 1,000 direct watches"
)

// fanout compares the CPU for sending each change to everyone. What the same writes cost the API server
// with nobody watching is taken off its figure. Nothing is taken off podherd's.
func fanout(c *cluster) {
	c.addNodes()
	count, cpu := scaled(30), figures{}
	changes := 2 * count
	messages := float64(changes * fanoutSubscribers)
	// change starts and ends every pod, and returns once the clock's handlers have seen it all.
	change := func(clock *stopwatch) {
		clock.time(c, running)
		clock.time(c, exited)
	}
	newClock := func() *stopwatch {
		c.seed(count, initialized)
		return &stopwatch{pods: count, interval: fanoutInterval}
	}
	apiServerCPU := func(watches int) float64 {
		clock := newClock()
		w := c.watchDirectly(watches, changes)
		defer w.stop()
		time.Sleep(500 * time.Millisecond)
		before := controlPlaneCPU(apiServer)
		change(clock)
		poll("every direct watch to get every change", 10*time.Millisecond, func() bool { return w.unfinished.Load() == 0 })
		return controlPlaneCPU(apiServer) - before
	}
	for range *repeats {
		writes := apiServerCPU(0)
		watched := apiServerCPU(fanoutSubscribers)
		log.Printf("API server %6.0f ms for %.0f messages and their writes, %.0f ms for the writes alone", watched/1e3, messages, writes/1e3)
		cpu.add(directWatches, (watched-writes)/messages)

		clock, s := newClock(), startPodherd(c.kubeconfig)
		clock.subscribe(s, podherd, fanoutSubscribers)
		s.calm()
		before := s.cpu()
		change(clock)
		used := s.cpu() - before
		log.Printf("podherd    %6.0f ms for %.0f messages", used/1e3, messages)
		cpu.add(podherd, used/messages)
		s.stop()
	}
	cpu.mustBePositive()
	cpu.compare("CPU a message to 1,000 subscribers", "%.1f µs", directWatches, 0.2)
}

// watches are on the API server, each with its own connection. They count their events and decode none.
type watches struct {
	unfinished atomic.Int64
	stop       context.CancelFunc
}

func (c *cluster) watchDirectly(count, events int) *watches {
	var now corev1.PodList
	check(onPods(c.Get()).Param("limit", "1").Do(ctx).Into(&now))
	client := must(pods.Client(c.config, pods.HTTP1))
	ctx, stop := context.WithCancel(ctx)
	w := &watches{stop: stop}
	w.unfinished.Store(int64(count))
	for range count {
		body := must(client.Get().Resource("pods").Param("watch", "true").Param("resourceVersion", now.ResourceVersion).Stream(ctx))
		go func() {
			defer body.Close()
			frames := bufio.NewReaderSize(body, 32<<10)
			for got := 1; ; got++ {
				if err := skipFrame(frames); ctx.Err() != nil {
					return
				} else if err != nil || got > events {
					log.Fatalf("a direct watch went wrong at event %d of %d: %v", got, events, err)
				}
				if got == events {
					w.unfinished.Add(-1)
				}
			}
		}()
	}
	return w
}

func skipFrame(from *bufio.Reader) error {
	var length [4]byte
	if _, err := io.ReadFull(from, length[:]); err != nil {
		return err
	}
	_, err := from.Discard(int(binary.BigEndian.Uint32(length[:])))
	return err
}
