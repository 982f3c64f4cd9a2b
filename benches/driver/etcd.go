package main

// Writes that go straight to etcd. The API server would take minutes over them, and serves them as any other.

import (
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/encoding/protowire"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// etcd is reached by gRPC, since its JSON gateway would cost it more than the writes do.
var etcd = sync.OnceValue(func() *grpc.ClientConn {
	url := strings.TrimSpace(string(must(os.ReadFile(clusterFile("etcd.url")))))
	return must(grpc.NewClient(strings.TrimPrefix(url, "http://"), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithNoProxy(), grpc.WithStaticStreamWindowSize(1<<20), grpc.WithStaticConnWindowSize(1<<20)))
})

// operation is an etcdserverpb.RequestOp.
type operation []byte

// transact applies operations as one revision, which it returns.
func transact(operations ...operation) (revision string) {
	const successTag, headerTag, revisionTag = 2, 1, 3
	var request, answer []byte
	for _, it := range operations {
		request = append(request, text(successTag, it)...)
	}
	check(etcd().Invoke(ctx, "/etcdserverpb.KV/Txn", &request, &answer, grpc.ForceCodec(rawCodec{})))
	eachField(fieldsOf(answer, headerTag)[0], func(tag protowire.Number, _ []byte, number uint64) {
		if tag == revisionTag {
			revision = strconv.FormatUint(number, 10)
		}
	})
	return revision
}

func put(key string, value []byte) operation {
	const putTag, keyTag, valueTag = 2, 1, 2
	return text(putTag, slices.Concat(text(keyTag, key), text(valueTag, value)))
}

func putPod(number int, pod []byte) operation {
	return put("/registry/pods/"+namespace+"/"+podName(number), envelope(runtime.TypeMeta{APIVersion: "v1", Kind: "Pod"}, pod))
}

func text[T ~string | ~[]byte](tag protowire.Number, value T) []byte {
	return protowire.AppendBytes(protowire.AppendTag(nil, tag, protowire.BytesType), []byte(value))
}

// fieldsOf has one body for each time that a field occurs.
func fieldsOf(message []byte, wanted protowire.Number) (bodies [][]byte) {
	eachField(message, func(tag protowire.Number, body []byte, _ uint64) {
		if tag == wanted {
			bodies = append(bodies, body)
		}
	})
	return bodies
}

const protobufPrefix = "k8s\x00"

// envelope wraps an object as Kubernetes stores and sends it.
func envelope(kind runtime.TypeMeta, encoded []byte) []byte {
	wrapped := runtime.Unknown{TypeMeta: kind, Raw: encoded}
	return append([]byte(protobufPrefix), must(wrapped.Marshal())...)
}

// seed puts the first count pods at a stage, whether or not they exist.
func (c *cluster) seed(count int, at stage) {
	var puts []operation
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
