package main

import (
	"io"
	"log"
	"net"
	"strings"
	"sync/atomic"
)

const loadPods = 100

// load counts all that passes between podherd and the API server while it syncs, its subscribers
// arrive and every task ends.
func load(c *cluster) {
	c.addNodes()
	measure := func(subscribers int) (kibibytes float64) {
		c.seed(loadPods, running)
		meter := startMeter(strings.TrimPrefix(c.config.Host, "https://"))
		defer meter.Close()
		s := startPodherd(c.kubeconfigVia(meter.Addr().String()))
		defer s.stop()
		clock := &stopwatch{pods: loadPods, interval: writeInterval}
		clock.subscribe(s, podherd, subscribers)
		clock.time(c, exited)
		log.Printf("%4d subscribers: %d connections, %d bytes sent, %d received; podherd peaks at %.0f MiB",
			subscribers, meter.connections.Load(), meter.sent.Load(), meter.received.Load(), s.peakMiB())
		return float64(meter.sent.Load()+meter.received.Load()) / 1024
	}
	one, thousand := measure(1), measure(1000)
	// Bookmarks and TLS records vary a little from run to run.
	report("API server traffic with 1,000 subscribers", "%.0f KiB", thousand, one, "one subscriber", 1.01)
}

// meter relays TCP connections and counts their bytes.
type meter struct {
	net.Listener
	connections    atomic.Int64
	sent, received counter
}

type counter struct{ atomic.Int64 }

func (c *counter) Write(data []byte) (int, error) {
	c.Add(int64(len(data)))
	return len(data), nil
}

func startMeter(upstream string) *meter {
	m := &meter{Listener: must(net.Listen("tcp", "127.0.0.1:0"))}
	relay := func(to, from net.Conn, count *counter) {
		defer to.Close()
		_, _ = io.Copy(to, io.TeeReader(from, count))
	}
	go func() {
		for client, err := m.Accept(); err == nil; client, err = m.Accept() {
			server := must(net.Dial("tcp", upstream))
			m.connections.Add(1)
			go relay(server, client, &m.sent)
			go relay(client, server, &m.received)
		}
	}()
	return m
}
