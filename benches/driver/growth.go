package main

import (
	"log"
	"time"
)

// growth compares the first sync of 15,000 and 150,000 pods. The cost of an empty cluster is taken
// off both, or it would flatter the larger one.
func growth(c *cluster) {
	const few, many = 15_000, 150_000
	c.addNodes()
	cpu, peak := map[int][]float64{}, map[int][]float64{}
	for range *repeats {
		for _, count := range []int{0, few, many} {
			through, stopReplayer := c.startReplayer(c.replayRunningPods(count))
			s := startPodherd(through.kubeconfig)
			s.mustSubscribe(count, func(task) {})
			took, used := time.Since(s.began), s.settledCPU()
			log.Printf("%6d pods: synced in %5.2f s, %5.0f ms of CPU, %5.1f MiB", count, took.Seconds(), used/1e3, s.peakMiB())
			cpu[count], peak[count] = append(cpu[count], used), append(peak[count], s.peakMiB()*1024)
			s.stop()
			stopReplayer()
		}
	}
	perPod := func(samples map[int][]float64, count int) float64 {
		return (quantile(samples[count], 0.5) - quantile(samples[0], 0.5)) / float64(count)
	}
	report("CPU a pod at 150,000 pods", "%.0f µs", perPod(cpu, many), perPod(cpu, few), "15,000 pods", 1.2)
	report("memory a pod at 150,000 pods", "%.2f KiB", perPod(peak, many), perPod(peak, few), "15,000 pods", 1.2)
}
