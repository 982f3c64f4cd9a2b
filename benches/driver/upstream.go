package main

import (
	"context"
	"io"
	"log"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
)

const (
	// upstreamCopies of each watch run at once, since the cost of one is lost in the noise of the writes.
	upstreamCopies = 30
	nobody         = "nobody"
)

// upstream compares what the two podherds cost the API server and etcd under churn. What the same writes
// cost in the same round with nobody watching is taken off both.
func upstream(c *cluster) {
	c.addNodes()
	lives, cpu := scaled(100), figures{}
	turns := []string{nobody, podherd, released}
	// The first writes of each kind cost more.
	c.churnCost(nobody, livesPerSecond)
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
	finish := func() {}
	if name != nobody {
		copier := c.newCopier()
		defer copier.stop()
		proxy, address := c.startProxy(copier.route)
		defer proxy.Close()
		// As long as the churn at its default size, so that each watch is renewed during it.
		s := setup{version: name, kubeconfig: c.kubeconfigVia(address), config: "watch: {upstream_timeout: 10s}"}.start()
		defer s.stop()
		f := s.follow(0, lives)
		finish = func() {
			f.mustSeeEndings(name, lives)
			copier.mustHaveRead(lives * eventsPerLife * len(c.trace[created]))
		}
		poll("the copies to be answered", 10*time.Millisecond, func() bool { return copier.unanswered.Load() == 0 })
	}
	time.Sleep(time.Second)

	server, store := controlPlaneCPU(apiServer), controlPlaneCPU("etcd")
	began := time.Now()
	paced(lives, time.Second/livesPerSecond, func(life int) { c.liveInEtcd(*podCount + life) })
	finish()
	// The API server ends a watch that falls behind, and every copy would then read the backlog again.
	if late := time.Since(began) - time.Duration(lives)*time.Second/livesPerSecond; late > 5*time.Second {
		log.Fatalf("the turn of %s ended %.0f s after its last pod was due; try a quieter machine", name, late.Seconds())
	}
	server, store = controlPlaneCPU(apiServer)-server, controlPlaneCPU("etcd")-store
	log.Printf("%-20s API server %5.0f ms, etcd %5.0f ms", name, server/1e3, store/1e3)
	return server + store
}

// copier repeats each of podherd's lists and watches, and throws the answers away.
type copier struct {
	host   string
	client *http.Client
	ctx    context.Context
	stop   func()
	// unanswered counts the copies that have no headers yet, and read the bytes of all.
	unanswered atomic.Int64
	read       counter
}

func (c *cluster) newCopier() *copier {
	// HTTP/1.1 with no gzip, so that each watch has a connection of its own, as podherd's have.
	transport := &http.Transport{TLSClientConfig: must(rest.TLSConfigFor(c.config)), MaxIdleConnsPerHost: 1000, DisableCompression: true}
	ctx, cancel := context.WithCancel(ctx)
	return &copier{host: c.config.Host, client: &http.Client{Transport: transport}, ctx: ctx, stop: func() {
		cancel()
		transport.CloseIdleConnections()
	}}
}

// route leaves the request itself to the real API server.
func (c *copier) route(r *http.Request) http.HandlerFunc {
	if r.Method == http.MethodGet && !strings.Contains(r.URL.Path, "/leases") {
		for range upstreamCopies - 1 {
			request := must(http.NewRequestWithContext(c.ctx, r.Method, c.host+r.URL.RequestURI(), nil))
			request.Header = r.Header.Clone()
			c.unanswered.Add(1)
			go c.send(request)
		}
	}
	return nil
}

func (c *copier) send(request *http.Request) {
	response, err := c.client.Do(request)
	c.unanswered.Add(-1)
	if err == nil {
		defer response.Body.Close()
		if response.StatusCode != http.StatusOK && request.URL.Query().Has("watch") {
			log.Fatalf("a copy of %s got %s", request.URL, response.Status)
		}
		_, err = io.Copy(&c.read, response.Body)
	}
	if c.ctx.Err() == nil {
		check(err)
	}
}

func (c *copier) mustHaveRead(bytesEach int) {
	poll("the copies to read the churn", 10*time.Millisecond, func() bool { return c.read.Load() >= int64(bytesEach*(upstreamCopies-1)) })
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
