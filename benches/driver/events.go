package main

import (
	"fmt"
	"log"
	"time"
)

// livesAtOnce is about how many of the replayed pods are alive at one time.
const livesAtOnce = 20

// watcher is a contender with a replaying server of its own.
type watcher struct {
	follower
	name string
	pods *replayed
}

// events measures the CPU for an event at two steady rates and in a burst. A real API server that shares the
// contenders' cores could not feed them that fast.
func events(c *cluster) {
	c.addNodes()
	for _, standing := range sizes() {
		c.measureEvents(standing)
	}
}

// measureEvents leaves out the stock informer, which only costs more, and the stripped one, which differs from
// the paged one only in its list.
func (c *cluster) measureEvents(standing int) {
	slowLives, fastLives, burstLives := scaled(150), scaled(750), scaled(1000)
	lives := slowLives + fastLives + *repeats*burstLives
	var watchers []watcher
	for _, name := range []string{podherd, http1, paged} {
		pods := c.replayRunningPods(standing)
		through, stopReplayer := c.startReplayer(pods)
		defer stopReplayer()
		f := follow(through, name, standing, lives)
		defer f.stop()
		watchers = append(watchers, watcher{f, name, pods})
	}

	next, used := standing, settledCPUs(watchers)
	// measure has feed give each watcher the events of that many new lives.
	measure := func(into figures, lives int, feed func(recording []frame)) {
		// The frames are made beforehand, or the replaying server would be slower than podherd.
		var recording []frame
		for _, it := range c.record(next, lives) {
			recording = append(recording, watchers[0].pods.frameOf(it))
		}
		next += lives
		feed(recording)
		before := used
		used = settledCPUs(watchers)
		for i, w := range watchers {
			perEvent := (used[i] - before[i]) / float64(len(recording))
			log.Printf("%-20s %5d events, %6.1f µs an event", w.name, len(recording), perEvent)
			into.add(w.name, perEvent)
		}
	}
	slow, fast, burst := figures{}, figures{}, figures{}
	measure(slow, slowLives, func(recording []frame) { feedAtRate(watchers, recording, 100) })
	measure(fast, fastLives, func(recording []frame) { feedAtRate(watchers, recording, 1000) })
	for range *repeats {
		measure(burst, burstLives, func(recording []frame) { feedInTurn(watchers, recording) })
	}
	for _, w := range watchers {
		w.mustSeeEndings(w.name, standing, lives)
	}

	compare := func(cpu figures, when string, atMost float64) {
		measure := fmt.Sprintf("CPU a replayed event %s, %s pods", when, grouped(standing))
		cpu.compare(measure, "%.0f µs", cpu.best(http1, paged), atMost)
	}
	compare(slow, "at 100 a second", 0.5)
	compare(fast, "at 1,000 a second", 0.5)
	compare(burst, "in a burst", 0.25)
}

func settledCPUs(watchers []watcher) []float64 {
	used := make([]float64, len(watchers))
	paced(len(watchers), 0, func(i int) { used[i] = watchers[i].settledCPU() })
	return used
}

// feedAtRate gives each event to all the watchers, by the clock.
func feedAtRate(watchers []watcher, recording []frame, perSecond int) {
	began := time.Now()
	for number, next := range recording {
		time.Sleep(time.Until(began.Add(time.Duration(number) * time.Second / time.Duration(perSecond))))
		// Who is woken first rotates.
		for place := range watchers {
			watchers[(number+place)%len(watchers)].pods.sendFrame(next)
		}
	}
}

// feedInTurn gives all the events to one watcher at a time, as fast as it reads.
func feedInTurn(watchers []watcher, recording []frame) {
	for _, w := range watchers {
		for _, next := range recording {
			w.pods.sendFrame(next)
		}
		w.calm()
	}
}

// record has every version of the pods with these numbers.
func (c *cluster) record(first, count int) (recording []change) {
	for end := first + count; first < end; first += livesAtOnce {
		for at := created; at <= deleted; at++ {
			for number := first; number < min(first+livesAtOnce, end); number++ {
				recording = append(recording, c.trace.change(number, at))
			}
		}
	}
	return recording
}
