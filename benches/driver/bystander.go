package main

import (
	"log"
	"sync"
	"sync/atomic"
	"time"
)

const (
	probeInterval     = 5 * time.Millisecond
	heartbeatInterval = 50 * time.Millisecond
)

// bystander asks for /live and watches a key that no task has, and notes how long either keeps it waiting.
type bystander struct {
	caller
	probe, heartbeat longest
	// isLive is what the last heartbeat said.
	isLive atomic.Bool
	// cuts counts the times that its stream was ended. It opens another.
	cuts atomic.Int64
}

// longest is the longest of a series of waits.
type longest struct {
	lock  sync.Mutex
	wait  time.Duration
	count int
}

func (l *longest) note(wait time.Duration) {
	l.lock.Lock()
	defer l.lock.Unlock()
	l.wait, l.count = max(l.wait, wait), l.count+1
}

func (l *longest) noted() int {
	l.lock.Lock()
	defer l.lock.Unlock()
	return l.count
}

// take waits out the wait that is under way, returns the longest in milliseconds, and starts anew.
func (l *longest) take(what string) float64 {
	before := l.noted()
	poll(what, time.Millisecond, func() bool { return l.noted() > before })
	l.lock.Lock()
	defer l.lock.Unlock()
	wait := l.wait
	l.wait = 0
	return wait.Seconds() * 1e3
}

func (s *server) startBystander(token string) *bystander {
	b := &bystander{caller: s.dial(ordinaryHost)}
	if s.secure {
		b.caller = b.withToken(token)
	}
	go b.keepProbing(s)
	go b.keepWatching()
	poll("a live heartbeat", time.Millisecond, b.isLive.Load)
	return b
}

func (b *bystander) keepProbing(s *server) {
	for {
		began := time.Now()
		if isUp := s.askAdmin("/live"); s.ctx.Err() != nil {
			return
		} else if !isUp {
			log.Fatalf("%s failed its liveness probe", s.version)
		}
		b.probe.note(time.Since(began))
		time.Sleep(probeInterval)
	}
}

func (b *bystander) keepWatching() {
	last := time.Now()
	for {
		_ = b.read("WatchTaskStates", text(keysTag, "no task has this key"), func(message []byte) bool {
			for _, heartbeat := range fieldsOf(message, heartbeatTag) {
				const liveTag = 1
				now := time.Now()
				b.heartbeat.note(now.Sub(last) - heartbeatInterval)
				b.isLive.Store(fieldsOf(heartbeat, liveTag) != nil)
				last = now
			}
			return true
		})
		if b.ctx.Err() != nil {
			return
		}
		b.cuts.Add(1)
		time.Sleep(heartbeatInterval)
	}
}

// gaps are the longest since the last call, in milliseconds.
func (b *bystander) gaps() (probe, heartbeat float64) {
	return b.probe.take("an answer from /live"), b.heartbeat.take("a heartbeat")
}
