package main

// Writes that go straight to etcd. The API server would take minutes over them, and serves them as any other.

import (
	"bytes"
	"encoding/json"
	"io"
	"log"
	"net/http"
	"os"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

type object = map[string]any

// etcdClient keeps a connection for each concurrent writer, since new ones would cost etcd CPU.
var etcdClient = &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 100}}

// transact applies operations as one revision, which it returns.
func transact(operations ...object) (revision string) {
	etcd := strings.TrimSpace(string(must(os.ReadFile(clusterFile("etcd.url")))))
	request := bytes.NewReader(must(json.Marshal(object{"success": operations})))
	response := must(etcdClient.Post(etcd+"/v3/kv/txn", "application/json", request))
	body := must(io.ReadAll(response.Body))
	if check(response.Body.Close()); response.StatusCode != http.StatusOK {
		log.Fatalf("etcd refused a write: %s", body)
	}
	var answer struct{ Header struct{ Revision string } }
	check(json.Unmarshal(body, &answer))
	return answer.Header.Revision
}

func etcdKey(resource, name string) []byte {
	return []byte("/registry/" + resource + "/" + namespace + "/" + name)
}

func putPod(number int, pod []byte) object {
	return object{"requestPut": object{"key": etcdKey("pods", podName(number)), "value": envelope("Pod", pod)}}
}

func deletePod(number int) object {
	return object{"requestDeleteRange": object{"key": etcdKey("pods", podName(number))}}
}

func putEvent(event *corev1.Event) object {
	return object{"requestPut": object{"key": etcdKey("events", event.Name), "value": envelope("Event", must(event.Marshal()))}}
}

func deleteEvents() object {
	return object{"requestDeleteRange": object{"key": etcdKey("events", ""), "rangeEnd": etcdKey("events", "\xff")}}
}

// envelope wraps an object as Kubernetes stores and sends it.
func envelope(kind string, encoded []byte) []byte {
	wrapped := runtime.Unknown{TypeMeta: runtime.TypeMeta{APIVersion: "v1", Kind: kind}, Raw: encoded}
	return append([]byte("k8s\x00"), must(wrapped.Marshal())...)
}

// seed puts the first count pods at a stage, whether or not they exist.
func (c *cluster) seed(count int, at stage) {
	var puts []object
	for number := range count {
		puts = append(puts, putPod(number, c.trace.encoded(number, at)))
	}
	var revision string
	for batch := range slices.Chunk(puts, 50) {
		revision = transact(batch...)
	}
	c.awaitCache(count-1, revision)
}

// awaitCache returns once the API server's cache has a pod at that revision.
func (c *cluster) awaitCache(number int, revision string) {
	poll("the API server's cache", 100*time.Millisecond, func() bool {
		var last corev1.Pod
		err := onPods(c.Get()).Name(podName(number)).Param("resourceVersion", "0").Do(ctx).Into(&last)
		return err == nil && last.ResourceVersion == revision
	})
}
