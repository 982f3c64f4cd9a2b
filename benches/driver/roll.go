package main

import (
	"fmt"
	"io"
	"log"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// roll times a roll of empty, simulated nodes, a tenth at a time, with a command that returns at once.
func roll(c *cluster) {
	first := 0
	for _, size := range sizes() {
		count := max(10, size/10)
		pool := fmt.Sprint("of-", size)
		for number := first; number < first+count; number++ {
			node := newNode(number)
			node.Labels["pool"] = pool
			// No kubelet renews it.
			node.Status.Conditions[0].LastHeartbeatTime = metav1.NewTime(time.Now().Add(time.Hour))
			do(c.Post().Resource("nodes").Body(node))
		}
		bareTook := c.timeBareRoll(first, count)
		first += count

		s := startPodherd(c.kubeconfig)
		s.mustSubscribe(0, func(task) {})
		before, apiServerBefore := s.cpu(), controlPlaneCPU(apiServer)
		took, _ := runTo(io.Discard, s.cli("drain", "-l", "pool="+pool, "--max-unavailable", strconv.Itoa(count/10), "--exec", "true")...)
		cpu, apiServerCPU := (s.cpu()-before)/1e3, (controlPlaneCPU(apiServer)-apiServerBefore)/1e3
		s.stop()
		c.mustHaveNoCordons()

		measure := fmt.Sprintf("roll of %s simulated nodes", grouped(count))
		report(measure, "%.1f s", took/1e3, bareTook.Seconds(), "bare cordons and uncordons", noTarget)
		report("CPU a node in a "+measure, "%.1f ms", cpu/float64(count), apiServerCPU/float64(count), "the API server's in that roll", noTarget)
	}
}

// timeBareRoll is the least that a roll can do: cordon each node and uncordon it, a tenth at a time.
func (c *cluster) timeBareRoll(first, count int) time.Duration {
	began, atOnce := time.Now(), count/10
	paced(atOnce, 0, func(lane int) {
		for number := first + lane; number < first+count; number += atOnce {
			c.setCordon(newNodeName(number), true)
			c.setCordon(newNodeName(number), false)
		}
	})
	return time.Since(began)
}

func (c *cluster) mustHaveNoCordons() {
	var cordoned corev1.NodeList
	check(c.Get().Resource("nodes").Param("fieldSelector", "spec.unschedulable=true").Do(ctx).Into(&cordoned))
	if len(cordoned.Items) > 0 {
		log.Fatalf("the roll left %d nodes cordoned", len(cordoned.Items))
	}
}
