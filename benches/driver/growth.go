package main

import (
	"bufio"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
)

// growth compares the first sync of 15,000 and 150,000 pods. The cost of an empty cluster is taken
// off both, or it would flatter the larger one.
func growth(c *cluster) {
	const few, many = 15_000, 150_000
	c.addNodes()
	cpu, peak := map[int][]float64{}, map[int][]float64{}
	for range *repeats {
		for _, count := range []int{0, few, many} {
			replayer, address := c.startReplayer(count)
			s := startPodherd(c.kubeconfigVia(address))
			s.mustSubscribe(count, func(task) {})
			took, used := time.Since(s.began), s.settledCPU()
			log.Printf("%6d pods: synced in %5.2f s, %5.0f ms of CPU, %5.1f MiB", count, took.Seconds(), used/1e3, s.peakMiB())
			cpu[count], peak[count] = append(cpu[count], used), append(peak[count], s.peakMiB()*1024)
			s.stop()
			check(replayer.Close())
		}
	}
	perPod := func(samples map[int][]float64, count int) float64 {
		return (quantile(samples[count], 0.5) - quantile(samples[0], 0.5)) / float64(count)
	}
	report("CPU a pod at 150,000 pods", "%.0f µs", perPod(cpu, many), perPod(cpu, few), "15,000 pods", 1.2)
	report("memory a pod at 150,000 pods", "%.2f KiB", perPod(peak, many), perPod(peak, few), "15,000 pods", 1.2)
}

// startReplayer makes up the list of pods, and passes every other request to the real API server.
func (c *cluster) startReplayer(count int) (server *http.Server, address string) {
	quiet := log.New(io.Discard, "", 0)
	real := httputil.NewSingleHostReverseProxy(must(url.Parse(c.config.Host)))
	real.Transport, real.FlushInterval, real.ErrorLog = must(rest.TransportFor(c.config)), -1, quiet
	server = &http.Server{ErrorLog: quiet, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/api/v1/pods" || r.URL.Query().Has("watch") {
			real.ServeHTTP(w, r)
			return
		}
		w.Header().Set("Content-Type", runtime.ContentTypeProtobuf)
		c.writePodList(w, count)
	})}
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go server.ServeTLS(listener, clusterFile("apiserver.crt"), clusterFile("apiserver.key"))
	return server, listener.Addr().String()
}

// writePodList streams the list, which at 150,000 pods has 2 GB.
func (c *cluster) writePodList(to io.Writer, count int) {
	var empty corev1.PodList
	check(onPods(c.Get()).Do(ctx).Into(&empty))
	// The list is field 2 of the envelope, and each pod is field 2 of the list.
	field := func(length int) []byte {
		return protowire.AppendVarint(protowire.AppendTag(nil, 2, protowire.BytesType), uint64(length))
	}
	metadata, size := must(empty.Marshal()), len(c.trace[running])
	item := field(size)

	w := bufio.NewWriterSize(to, 1<<16)
	w.WriteString("k8s\x00")
	w.Write(field(len(metadata) + count*(len(item)+size)))
	w.Write(metadata)
	for number := range count {
		w.Write(item)
		w.Write(c.trace.encoded(number, running))
	}
	check(w.Flush())
}
