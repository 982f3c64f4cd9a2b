package main

import (
	"encoding/binary"
	"encoding/json"
	"log"
	"net/http"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
)

// livesAtOnce is about how many of the churn's pods are alive at one time.
const livesAtOnce = 20

// burst replays the recorded lives to one contender at a time, as fast as it reads. A real API server that shares
// the contenders' cores could not feed them that fast.
func burst(c *cluster) {
	lives := *podCount / 10
	c.addNodes()
	recording := c.record(lives)
	events, cpu := float64(len(recording.protobuf)), figures{}
	for name := range turns() {
		release := make(chan struct{})
		replayer, address := c.startReplayer(*podCount, c.replayWatch(recording, release))
		replayed := *c
		replayed.kubeconfig = c.kubeconfigVia(address)
		f := follow(&replayed, name, lives)
		before, began := f.settledCPU(), time.Now()
		close(release)
		f.mustSeeEndings(name, lives)
		rate := events / time.Since(began).Seconds()
		perEvent := (f.settledCPU() - before) / events
		log.Printf("burst  %-20s %6.0f events a second %7.1f µs an event %6.1f MiB", name, rate, perEvent, f.peakMiB())
		cpu.add(name, perEvent)
		f.stop()
		check(replayer.Close())
	}
	cpu.compareCPU("CPU an event in a burst", 0.25)
}

type object = map[string]any

// recording has the same watch events in both formats.
type recording struct{ protobuf, json [][]byte }

func (c *cluster) record(lives int) (r recording) {
	for first := 0; first < lives; first += livesAtOnce {
		for at := created; at <= deleted; at++ {
			kind := watch.Modified
			if at == created {
				kind = watch.Added
			} else if at == deleted {
				kind = watch.Deleted
			}
			for life := first; life < min(first+livesAtOnce, lives); life++ {
				pod := c.trace.stored(*podCount+life, at)
				pod.ResourceVersion = strconv.Itoa(1_000_000 + len(r.json))
				r.protobuf, r.json = append(r.protobuf, protobufEvent(kind, pod)), append(r.json, jsonEvent(kind, pod))
			}
		}
	}
	return r
}

// replayWatch sends nothing new until release is closed, and then the whole recording.
func (c *cluster) replayWatch(recording recording, release <-chan struct{}) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		events, contentType := recording.json, runtime.ContentTypeJSON
		if strings.Contains(r.Header.Get("Accept"), runtime.ContentTypeProtobuf) {
			events, contentType = recording.protobuf, runtime.ContentTypeProtobuf+";stream=watch"
		}
		w.Header().Set("Content-Type", contentType)
		// Python does not list: it asks its watch for the pods that exist.
		if r.URL.Query().Get("resourceVersion") == "0" {
			for number := range *podCount {
				w.Write(jsonEvent(watch.Added, c.trace.stored(number, running)))
			}
		}
		w.(http.Flusher).Flush()
		select {
		case <-release:
		case <-r.Context().Done():
			return
		}
		for _, event := range events {
			w.Write(event)
		}
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	}
}

func protobufEvent(kind watch.EventType, pod *corev1.Pod) []byte {
	return watchFrame(kind, envelope("Pod", must(pod.Marshal())))
}

func watchFrame(kind watch.EventType, enveloped []byte) []byte {
	event := metav1.WatchEvent{Type: string(kind), Object: runtime.RawExtension{Raw: enveloped}}
	return append(binary.BigEndian.AppendUint32(nil, uint32(event.Size())), must(event.Marshal())...)
}

func jsonEvent(kind watch.EventType, pod *corev1.Pod) []byte {
	pod.APIVersion, pod.Kind = "v1", "Pod"
	return append(must(json.Marshal(object{"type": kind, "object": pod})), '\n')
}
