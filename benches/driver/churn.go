package main

// livesInFlight is how far a replaying server may be ahead of podherd's subscriber.
const livesInFlight = 500

// churn replays the lives of pods as fast as podherd gives their verdicts.
type churn struct {
	live func(number int)
	// over has a value for each pod whose last change the subscriber has seen, with the right verdict.
	over       chan struct{}
	sent, seen int
}

// startChurn takes a function that sends all the changes of one pod, and one that says if an ended task shows the last.
func (s *server) startChurn(live func(number int), isLast func(task) bool) *churn {
	over, isCounted := make(chan struct{}, livesInFlight), map[string]bool{}
	s.mustSubscribe(0, func(t task) {
		if code, ok := t.ending(); ok && isLast(t) && code == exitCode(podNumber(t.name)) && !isCounted[t.name] {
			isCounted[t.name] = true
			over <- struct{}{}
		}
	})
	return &churn{live: live, over: over}
}

// runUpTo returns once that many lives in all are over.
func (c *churn) runUpTo(count int) {
	for ; c.sent < count; c.sent++ {
		c.awaitSeen(c.sent - livesInFlight)
		c.live(c.sent)
	}
	c.awaitSeen(count)
}

func (c *churn) awaitSeen(count int) {
	for ; c.seen < count; c.seen++ {
		receive(c.over, "the verdicts of replayed pods")
	}
}
