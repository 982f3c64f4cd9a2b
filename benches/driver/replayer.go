package main

import (
	"bufio"
	"encoding/binary"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"
)

// firstVersion is the resource version of all that a replaying server lists. Later ones have as many digits.
const firstVersion = 10_000_000

var changesMade atomic.Int64

// nextVersion is for an object that has changed.
func nextVersion() int { return firstVersion + int(changesMade.Add(1)) }

// item is an object in protobuf, with the fields that a selector may ask about.
type item struct {
	encoded []byte
	fields  fields.Set
}

type change struct {
	kind watch.EventType
	item
}

// frame is a change as a watch sends it.
type frame item

// replayed is a kind of object that a replaying server makes up, for one contender.
type replayed struct {
	runtime.TypeMeta
	// listed gives each of the count objects that exist at the start.
	count  int
	listed func(number int) item
	// changes go to the contender's watch.
	changes chan frame
}

func replay(apiVersion, kind string, count int, listed func(number int) item) *replayed {
	return &replayed{runtime.TypeMeta{APIVersion: apiVersion, Kind: kind}, count, listed, make(chan frame, 256)}
}

func (c *cluster) replayRunningPods(count int) *replayed {
	return replay("v1", "Pod", count, func(number int) item { return item{encoded: c.trace.encoded(number, running)} })
}

func (r *replayed) path() string {
	root := "/apis/"
	if r.APIVersion == "v1" {
		root = "/api/"
	}
	return root + r.APIVersion + "/" + strings.ToLower(r.Kind) + "s"
}

func (r *replayed) send(next change) { r.sendFrame(r.frameOf(next)) }

func (r *replayed) sendFrame(next frame) {
	select {
	case r.changes <- next:
	case <-time.After(*patience):
		log.Fatalf("waited in vain for a contender to read its watch of %s", r.path())
	}
}

// route answers the GET requests for a path.
type route interface {
	http.Handler
	path() string
}

// startReplayer serves these routes, and passes all else to the real API server.
// It returns the cluster as seen through it.
func (c *cluster) startReplayer(madeUp ...route) (through *cluster, stop func()) {
	quiet := log.New(io.Discard, "", 0)
	real := httputil.NewSingleHostReverseProxy(must(url.Parse(c.config.Host)))
	real.Transport, real.FlushInterval, real.ErrorLog = must(rest.TransportFor(c.config)), -1, quiet
	routes := http.NewServeMux()
	routes.Handle("/", real)
	for _, it := range madeUp {
		routes.Handle("GET "+it.path(), it)
	}
	server := &http.Server{ErrorLog: quiet, Handler: routes}
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go server.ServeTLS(listener, clusterFile("apiserver.crt"), clusterFile("apiserver.key"))

	through = new(*c)
	through.kubeconfig = c.kubeconfigVia(listener.Addr().String())
	return through, func() { check(server.Close()) }
}

func (r *replayed) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	selector := must(fields.ParseSelector(request.URL.Query().Get("fieldSelector")))
	if request.URL.Query().Has("watch") {
		r.serveWatch(w, request, selector)
	} else {
		r.serveList(w, request.URL.Query(), selector)
	}
}

// serveList pages unless version 0 is asked for, as the real API server does.
func (r *replayed) serveList(to http.ResponseWriter, query url.Values, selector fields.Selector) {
	page := metav1.ListMeta{ResourceVersion: strconv.Itoa(firstVersion + int(changesMade.Load()))}
	first, _ := strconv.Atoi(query.Get("continue"))
	end := r.count
	if limit, _ := strconv.Atoi(query.Get("limit")); limit > 0 && query.Get("resourceVersion") != "0" && first+limit < end {
		end = first + limit
		page.Continue = strconv.Itoa(end)
	}
	// The type is field 1 of the envelope, and the list field 2. The list's metadata is its field 1, and each item field 2.
	fieldTwo := func(length int) []byte {
		return protowire.AppendVarint(protowire.AppendTag(nil, 2, protowire.BytesType), uint64(length))
	}
	writeList := func(w io.Writer) {
		w.Write(text(1, must(page.Marshal())))
		for number := first; number < end; number++ {
			if it := r.listed(number); selector.Matches(it.fields) {
				w.Write(fieldTwo(len(it.encoded)))
				w.Write(it.encoded)
			}
		}
	}
	// 150,000 pods have 2 GB, so the list is made twice: once for its length, and once as it is sent.
	var length counter
	writeList(&length)

	to.Header().Set("Content-Type", runtime.ContentTypeProtobuf)
	w := bufio.NewWriterSize(to, 1<<16)
	w.WriteString(protobufPrefix)
	w.Write(text(1, must((&runtime.TypeMeta{APIVersion: r.APIVersion, Kind: r.Kind + "List"}).Marshal())))
	w.Write(fieldTwo(int(length.Load())))
	writeList(w)
	w.Flush()
}

func (r *replayed) serveWatch(w http.ResponseWriter, request *http.Request, selector fields.Selector) {
	w.Header().Set("Content-Type", runtime.ContentTypeProtobuf+";stream=watch")
	timeout := time.After(time.Duration(must(strconv.Atoi(request.URL.Query().Get("timeoutSeconds")))) * time.Second)
	for {
		if len(r.changes) == 0 {
			w.(http.Flusher).Flush()
		}
		select {
		case next := <-r.changes:
			if selector.Matches(next.fields) {
				w.Write(next.encoded)
			}
		case <-timeout:
			return
		case <-request.Context().Done():
			return
		}
	}
}

func (r *replayed) frameOf(of change) frame {
	event := metav1.WatchEvent{Type: string(of.kind), Object: runtime.RawExtension{Raw: envelope(r.TypeMeta, of.encoded)}}
	length := binary.BigEndian.AppendUint32(nil, uint32(event.Size()))
	return frame{append(length, must(event.Marshal())...), of.fields}
}
