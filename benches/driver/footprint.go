package main

import (
	"log"
	"time"
)

const livesPerSecond = 10

// footprint measures the first sync of each contender alone, and then all of them under the same churn.
func footprint(c *cluster) {
	lives := *podCount / 10
	c.addNodes()
	c.seed(*podCount, running)

	syncTime, syncCPU, churnCPU, peak := figures{}, figures{}, figures{}, figures{}
	followers := map[string]follower{}
	for name, isLast := range turns() {
		f := follow(c, name, *podCount, lives)
		took := time.Since(f.began)
		perPod := (f.settledCPU() - f.startCPU) / float64(*podCount)
		log.Printf("sync   %-20s %6.2f s %7.1f µs a pod %6.1f MiB", name, took.Seconds(), perPod, f.peakMiB())
		syncTime.add(name, took.Seconds())
		syncCPU.add(name, perPod)
		if followers[name] = f; !isLast {
			f.stop()
		}
	}

	reader, before := c.startReader(), map[string]float64{}
	for name, f := range followers {
		before[name] = f.cpu()
	}
	began, events := time.Now(), float64(lives*eventsPerLife)
	paced(lives, time.Second/livesPerSecond, func(life int) { c.live(*podCount+life, 210*time.Millisecond) })
	log.Printf("churn  %.0f events, %.0f a second", events, events/time.Since(began).Seconds())
	churnCPU.add(curl, reader.finish(events*float64(len(c.trace.succeeding[created])))/events)
	for _, name := range contenders {
		f := followers[name]
		f.mustSeeEndings(name, *podCount, lives)
		churnCPU.add(name, (f.settledCPU()-before[name])/events)
		peak.add(name, f.peakMiB())
		log.Printf("churn  %-20s %d endings %7.1f µs an event %6.1f MiB", name, lives, churnCPU.median(name), f.peakMiB())
		f.stop()
	}

	syncCPU.compareCPU("CPU a pod at the first sync", 0.25)
	churnCPU.compareCPU("CPU an event at 100 a second", 0.5)
	churnCPU.compare("CPU an event at 100 a second", "%.0f µs", curl, noTarget)
	peak.compare("peak memory", "%.0f MiB", stock, 0.1)
	peak.compare("peak memory", "%.0f MiB", paged, 1.0/3)
	peak.compare("peak memory", "%.0f MiB", python, noTarget)
	syncTime.compare("time to synced", "%.2f s", syncTime.bestInformer(), 1)
}
