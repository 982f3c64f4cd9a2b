package main

import (
	"log"
	"time"
)

// livesAtOnce is about how many of the churn's pods are alive at one time.
const livesAtOnce = 20

// burst replays the recorded lives to one contender at a time, as fast as it reads. A real API server that shares
// the contenders' cores could not feed them that fast.
func burst(c *cluster) {
	lives := *podCount / 10
	c.addNodes()
	cpu := figures{}
	for name := range turns() {
		replayedPods := c.replayRunningPods(*podCount)
		through, stopReplayer := c.startReplayer(replayedPods)
		f := follow(through, name, lives)
		recording := c.record(lives)
		events := float64(len(recording))
		before, began := f.settledCPU(), time.Now()
		for _, next := range recording {
			replayedPods.send(next)
		}
		f.mustSeeEndings(name, lives)
		rate := events / time.Since(began).Seconds()
		perEvent := (f.settledCPU() - before) / events
		log.Printf("burst  %-20s %6.0f events a second %7.1f µs an event %6.1f MiB", name, rate, perEvent, f.peakMiB())
		cpu.add(name, perEvent)
		f.stop()
		stopReplayer()
	}
	cpu.compareCPU("CPU an event in a burst", 0.25)
}

// record has every version of the pods that follow the first *podCount.
func (c *cluster) record(lives int) (recording []change) {
	for first := 0; first < lives; first += livesAtOnce {
		for at := created; at <= deleted; at++ {
			for life := first; life < min(first+livesAtOnce, lives); life++ {
				recording = append(recording, c.trace.change(*podCount+life, at))
			}
		}
	}
	return recording
}
