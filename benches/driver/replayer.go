package main

import (
	"bufio"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strconv"

	"google.golang.org/protobuf/encoding/protowire"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
)

// startReplayer makes up the list of pods, and their watch if one is given. All else goes to the real API server.
func (c *cluster) startReplayer(count int, watch http.HandlerFunc) (server *http.Server, address string) {
	quiet := log.New(io.Discard, "", 0)
	real := httputil.NewSingleHostReverseProxy(must(url.Parse(c.config.Host)))
	real.Transport, real.FlushInterval, real.ErrorLog = must(rest.TransportFor(c.config)), -1, quiet
	server = &http.Server{ErrorLog: quiet, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		isForPods, isWatch := r.URL.Path == "/api/v1/pods", r.URL.Query().Has("watch")
		switch {
		case isForPods && !isWatch:
			w.Header().Set("Content-Type", runtime.ContentTypeProtobuf)
			c.writePodList(w, count, r.URL.Query())
		case isForPods && watch != nil:
			watch(w, r)
		default:
			real.ServeHTTP(w, r)
		}
	})}
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go server.ServeTLS(listener, clusterFile("apiserver.crt"), clusterFile("apiserver.key"))
	return server, listener.Addr().String()
}

// writePodList streams the list, which at 150,000 pods has 2 GB.
// As the real API server does, it pages unless version 0 is asked for.
func (c *cluster) writePodList(to io.Writer, count int, query url.Values) {
	var empty corev1.PodList
	check(onPods(c.Get()).Do(ctx).Into(&empty))
	first, _ := strconv.Atoi(query.Get("continue"))
	if limit, _ := strconv.Atoi(query.Get("limit")); limit > 0 && query.Get("resourceVersion") != "0" && first+limit < count {
		count = first + limit
		empty.Continue = strconv.Itoa(count)
	}
	// The list is field 2 of the envelope, and each pod is field 2 of the list.
	field := func(length int) []byte {
		return protowire.AppendVarint(protowire.AppendTag(nil, 2, protowire.BytesType), uint64(length))
	}
	metadata, size := must(empty.Marshal()), len(c.trace[running])
	item := field(size)

	w := bufio.NewWriterSize(to, 1<<16)
	kind := must((&runtime.TypeMeta{APIVersion: "v1", Kind: "PodList"}).Marshal())
	w.Write(protowire.AppendBytes(protowire.AppendTag([]byte("k8s\x00"), 1, protowire.BytesType), kind))
	w.Write(field(len(metadata) + (count-first)*(len(item)+size)))
	w.Write(metadata)
	for number := first; number < count; number++ {
		w.Write(item)
		w.Write(c.trace.encoded(number, running))
	}
	check(w.Flush())
}
