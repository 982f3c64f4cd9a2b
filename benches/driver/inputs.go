package main

// The loads of the stall row.

import (
	"bytes"
	"fmt"
	"log"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
)

const (
	relistLoad   = "a relist"
	selectorLoad = "an 8 KiB selector"
	watchesLoad  = "one-key watches"
)

// amongReplayedPods has the loads that may take longer with more pods.
func (r *stallRow) amongReplayedPods(version string, count int, withCalls bool) {
	withSelector, withWatches := withCalls && isChosen("selector"), withCalls && isChosen("watches")
	if !isChosen("relist") && !withSelector && !withWatches {
		return
	}
	var listed atomic.Int64
	listed.Store(int64(count))
	changes := make(feed)
	replayer, address := r.startProxy(r.replayPods(func() int { return int(listed.Load()) }, changes.serve))
	defer replayer.Close()
	s := r.stage(setup{version: version, kubeconfig: r.kubeconfigVia(address)})
	defer s.stop()
	if isChosen("relist") {
		s.relist(count, func() {
			listed.Add(1)
			gone := metav1.Status{Status: metav1.StatusFailure, Code: http.StatusGone, Reason: metav1.StatusReasonExpired, Message: "too old resource version"}
			changes.send(watchFrame(watch.Error, envelope("Status", must(gone.Marshal()))))
		})
	}
	if withSelector {
		s.during(among(selectorLoad, count), s.longSelector)
	}
	if withWatches {
		s.oneKeyWatches(count)
	}
}

func (s *scene) relist(count int, addPodAndExpire func()) {
	// Only the second list has this pod, so its arrival shows that the list was taken in.
	newcomer := must(s.bystander.open("WatchTaskStates", text(keysTag, s.keys()(count))))
	await := func(tag protowire.Number) {
		for message := []byte(nil); fieldsOf(message, tag) == nil; {
			check(newcomer.RecvMsg(&message))
		}
	}
	s.gapsDuring(func() { await(syncedTag) })
	s.during(among(relistLoad, count), func() {
		addPodAndExpire()
		await(taskTag)
		poll("a live heartbeat", time.Millisecond, s.bystander.isLive.Load)
	})
}

// keys returns the function from a pod's number to its task's key.
func (s *scene) keys() func(number int) string {
	const answerTag = 1
	first := readTask(fieldsOf(must(s.bystander.call("GetTask", naming(0))), answerTag)[0]).key
	return func(number int) string { return strings.Replace(first, "_0000000", fmt.Sprintf("_%07d", number), 1) }
}

// longSelector lists with terms that every task passes, and a last one that none does, so that no page fills early.
func (s *scene) longSelector() {
	const tasksTag = 1
	selector := strings.Repeat("!a,", 8<<10/3) + "z"
	o, hangUp := s.crowd(1, 0, func(abuser caller, _ int) error {
		page, err := abuser.call("ListTasks", text(selectorTag, selector))
		if fieldsOf(page, tasksTag) != nil {
			log.Fatalf("%s listed a task that the selector leaves out", s.version)
		}
		return err
	})
	hangUp()
	s.mustBe(o, codes.OK)
}

func (s *scene) oneKeyWatches(pods int) {
	key := s.keys()
	s.during(among(watchesLoad, pods), func() {
		o, hangUp := s.crowd(min(2000, scaled(2000)), 0, func(abuser caller, number int) error {
			tasks, err := abuser.snapshot(text(keysTag, key(number%pods)))
			if err == nil && tasks != 1 {
				log.Fatalf("%s has %d tasks for one key", s.version, tasks)
			}
			return err
		})
		hangUp()
		s.mustBe(o, codes.OK)
	})
}

// sidecarCalls holds as many shutdowns open as the default limits.concurrent_mutations.
func (r *stallRow) sidecarCalls(version string) {
	const load, victim, stuck = "512 `ShutdownSidecar` calls", 0, 1
	r.seed(1, running)
	pod := r.trace.stored(stuck, exited)
	for i, it := range pod.Status.ContainerStatuses {
		if it.State.Running != nil {
			waiting := corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "ContainerCreating"}}
			pod.Status.ContainerStatuses[i] = corev1.ContainerStatus{Name: it.Name, Image: it.Image, State: waiting}
		}
	}
	r.awaitCache(stuck, transact(putPod(stuck, must(pod.Marshal()))))
	s := r.stage(setup{version: version, kubeconfig: r.kubeconfig})
	defer s.stop()
	s.atRest()

	const podNameTag, dryRunTag = 3, 3
	refused, node := 0.0, text(nodeTag, nodeName(nodeCount-1))
	s.during(load, func() {
		request := slices.Concat(text(namespaceTag, namespace), text(podNameTag, pod.Name))
		o, hangUp := s.crowd(512, 0, func(abuser caller, _ int) error {
			return abuser.read("ShutdownSidecar", request, func([]byte) bool { return false })
		})
		defer hangUp()
		s.mustBe(o, codes.OK)
		for method, request := range map[string][]byte{
			"KillTask": naming(victim), "DrainNode": slices.Concat(node, yes(dryRunTag)), "CancelDrain": node,
		} {
			_, err := s.bystander.call(method, request)
			switch code := status.Code(err); {
			case code == codes.ResourceExhausted:
				refused++
			case method == "CancelDrain" && (code == codes.NotFound || code == codes.FailedPrecondition):
				// It was let in, and found no drain to cancel.
			case err != nil:
				log.Fatalf("%s failed a bystander's %s: %v", version, method, err)
			}
		}
	})
	s.noteHarm("refusals of a bystander's kill, drain and cancel, "+load, "%.0f of 3", refused)
}

// longKeys opens its streams one after another, so that the memory is what they hold and not their requests.
func (r *stallRow) longKeys(version string) {
	s := r.stage(setup{version: version, kubeconfig: r.kubeconfig})
	defer s.stop()
	keys, request := min(50_000, scaled(50_000)), []byte{}
	for number := range keys {
		request = append(request, text(keysTag, fmt.Sprintf("%0160d", number))...)
	}
	s.duringGrowth("30 streams of "+commas(keys)+" long keys", func() {
		o, abuser := &outcomes{}, s.dial(abuserHost)
		defer abuser.connection.Close()
		for range 30 {
			_, err := abuser.snapshot(request)
			o.add(err)
		}
		s.mustBe(o, codes.OK)
	})
}

// largeRequest is all empty keys, which take the most memory to decode.
func (r *stallRow) largeRequest(version string) {
	s := r.stage(setup{version: version, kubeconfig: r.kubeconfig, secure: true})
	defer s.stop()
	request := bytes.Repeat(text(keysTag, ""), 8<<20/2-8)
	s.duringGrowth("an 8 MiB request with no token", func() {
		o := &outcomes{}
		_, err := s.dial(abuserHost).call("ListTasks", request)
		o.add(err)
		s.mustBe(o, codes.Unauthenticated)
	})
}

// badTokens come at four times the allowance for reviews, and for longer than its burst and its queue last.
func (r *stallRow) badTokens(version string) {
	const load, seconds, validCalls = "bad tokens", 4, 100
	allowance := max(20, scaled(500))
	r.seed(1, running)
	s := r.stage(setup{
		version: version, kubeconfig: r.kubeconfig, secure: true,
		config: fmt.Sprintf("limits: {api_requests_per_second: %d}", allowance),
	})
	defer s.stop()
	s.mayCut = true
	var failed atomic.Int64
	s.during(load, func() {
		done := make(chan struct{})
		go func() {
			defer close(done)
			paced(validCalls, seconds*time.Second/validCalls, func(int) {
				if _, err := s.bystander.call("GetTask", naming(0)); err != nil {
					failed.Add(1)
				}
			})
		}()
		o, hangUp := s.crowd(4*allowance*seconds, time.Second/time.Duration(4*allowance), func(abuser caller, number int) error {
			_, err := abuser.withToken(fmt.Sprint("not-a-token-", number)).call("GetTask", naming(0))
			return err
		})
		hangUp()
		<-done
		s.mustBe(o, codes.Unauthenticated, codes.Unavailable)
	})
	s.noteHarm("valid calls that fail, "+load, "%.0f of "+strconv.Itoa(validCalls), float64(failed.Load()))
	s.noteHarm("times that a valid stream is ended or refused, "+load, "%.0f", float64(s.bystander.cuts.Load()))
}

// manyEvents gives one pod a tenth of the Events, and then another pod all of them.
func (r *stallRow) manyEvents(version string) {
	r.seed(4, initialized)
	events := make(feed)
	proxy, address := r.startProxy(func(request *http.Request) http.HandlerFunc {
		if request.URL.Path == "/api/v1/events" && request.URL.Query().Has("watch") {
			return events.serve
		}
		return nil
	})
	defer proxy.Close()
	s := r.stage(setup{version: version, kubeconfig: r.kubeconfigVia(address)})
	defer s.stop()

	serial := 0
	warning := func(pod int) []byte {
		serial++
		event := podEvent(pod, serial, corev1.EventTypeWarning, "FailedMount", "", fmt.Sprintf(`MountVolume.SetUp failed for volume "v%d"`, serial))
		event.ResourceVersion = strconv.Itoa(1_000_000 + serial)
		return watchFrame(watch.Added, envelope("Event", must(event.Marshal())))
	}
	for turn, count := range []int{scaled(2000), scaled(20_000)} {
		// The last Event is about another pod, and shows that podherd has got through the rest.
		flooded, witness, frames := 2*turn, 2*turn+1, []byte{}
		for range count {
			frames = append(frames, warning(flooded)...)
		}
		frames = append(frames, warning(witness)...)
		var used float64
		flood := func() {
			const eventsTag = 2
			before := s.cpu()
			events.send(frames)
			poll(version+" to show the last Event", probeInterval, func() bool {
				return fieldsOf(must(s.bystander.call("GetTask", naming(witness))), eventsTag) != nil
			})
			used = s.cpu() - before
		}
		load := commas(count) + " Events on one pod"
		if turn == 0 {
			s.gapsDuring(flood)
		} else {
			s.during(load, flood)
		}
		s.noteHarm("CPU an Event, "+load, "%.0f µs", used/float64(count))
	}
}

// manyLabels leaves its pods behind, so it goes last.
func (r *stallRow) manyLabels(version string) {
	const pods = 4
	labels := min(40_000, scaled(40_000))
	for number := range pods {
		pod := r.trace.stored(number, running)
		for label := range labels {
			pod.Labels[fmt.Sprint("l", label)] = ""
		}
		r.awaitCache(number, transact(putPod(number, must(pod.Marshal()))))
	}
	s := r.stage(setup{version: version, kubeconfig: r.kubeconfig})
	defer s.stop()
	s.during(among(selectorLoad, pods)+" of "+commas(labels)+" labels", s.longSelector)
}
