package main

import (
	"log"
	"time"

	corev1 "k8s.io/api/core/v1"
)

const (
	// upstreamCopies run at once, since the cost of one is lost in the noise of the writes.
	upstreamCopies = 10
	nobody         = "nobody"
)

// upstream compares what the two podherds cost the API server and etcd under churn. What the same writes
// cost in the same round with nobody watching is taken off both.
func upstream(c *cluster) {
	c.addNodes()
	lives, cpu := scaled(100), figures{}
	turns := []string{nobody, podherd, released}
	for round := range *repeats {
		used := map[string]float64{}
		for turn := range turns {
			name := turns[(round+turn)%len(turns)]
			used[name] = c.churnCost(name, lives)
		}
		for _, name := range []string{podherd, released} {
			cpu.add(name, (used[name]-used[nobody])/float64(lives*upstreamCopies))
		}
	}
	cpu.mustBePositive()
	cpu.compare("API server's and etcd's CPU for the watches, a pod's life with its Events", "%.0f µs", released, 1.25)
}

// churnCost is the CPU of the API server and etcd together, in microseconds.
func (c *cluster) churnCost(name string, lives int) float64 {
	transact(deleteEvents())
	var followers []follower
	for replica := 0; name != nobody && replica < upstreamCopies; replica++ {
		// As long as the churn at its default size, so that each watch is renewed during it.
		s := setup{version: name, kubeconfig: c.kubeconfig, replica: replica, config: "watch: {upstream_timeout: 10s}"}.start()
		defer s.stop()
		followers = append(followers, s.follow(0, lives))
	}
	time.Sleep(time.Second)

	server, etcd := controlPlaneCPU(apiServer), controlPlaneCPU("etcd")
	paced(lives, time.Second/livesPerSecond, func(life int) { c.liveInEtcd(*podCount + life) })
	for _, f := range followers {
		f.mustSeeEndings(name, lives)
	}
	server, etcd = controlPlaneCPU(apiServer)-server, controlPlaneCPU("etcd")-etcd
	log.Printf("%-20s API server %5.0f ms, etcd %5.0f ms", name, server/1e3, etcd/1e3)
	return server + etcd
}

type usualEvent struct{ reason, container, message string }

// usualEvents are what the scheduler and a kubelet write after each stage of a life in which nothing goes wrong.
var usualEvents = map[stage][]usualEvent{
	created + 1: {{"Scheduled", "", "Successfully assigned the pod to its node"}},
	taken:       startOf("istio-init"),
	initialized: append(append([]usualEvent{{"Pulling", "base", `Pulling image "apache/airflow:3.1.0"`}},
		startOf("base")...), startOf("istio-proxy")...),
	deleting: {{"Killing", "istio-proxy", "Stopping container istio-proxy"}},
}

func startOf(container string) []usualEvent {
	return []usualEvent{
		{"Pulled", container, "The container's image is present on the machine"},
		{"Created", container, "Created container: " + container},
		{"Started", container, "Started container " + container},
	}
}

// liveInEtcd takes one pod through the recorded life, with each version and each Event as a write of its own.
func (c *cluster) liveInEtcd(number int) {
	const pause = 40 * time.Millisecond
	serial := 0
	for at := created; at < deleted; at++ {
		transact(putPod(number, must(c.trace.stored(number, at).Marshal())))
		time.Sleep(pause)
		for _, it := range usualEvents[at] {
			serial++
			transact(putEvent(podEvent(number, serial, corev1.EventTypeNormal, it.reason, it.container, it.message)))
			time.Sleep(pause)
		}
	}
	transact(deletePod(number))
}
