package main

import (
	"flag"
	"fmt"
	"log"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const allLoads = "relist,selector,watches,sidecars,keys,request,tokens,events,labels"

var loads = flag.String("loads", allLoads, "the loads of the stall row")

func isChosen(load string) bool { return slices.Contains(strings.Split(*loads, ","), load) }

// stall measures what a relist, and each of some abusive inputs, does to a bystander of either podherd.
func stall(c *cluster) {
	for load := range strings.SplitSeq(*loads, ",") {
		if !slices.Contains(strings.Split(allLoads, ","), load) {
			log.Fatalf("no load %q; there are: %s", load, allLoads)
		}
	}
	// So that the bystander never waits for the driver's other goroutines, but only for the kernel.
	runtime.GOMAXPROCS(runtime.NumCPU() + 8)
	c.addNodes()
	r := &stallRow{cluster: c, figures: map[measure]figures{}}
	few, many := scaled(15_000), scaled(150_000)
	// The replayed lists would also have the real pods, so they go first.
	for _, count := range []int{few, many} {
		for version := range versions {
			// Among the many, the released podherd would take a minute over the calls.
			r.amongReplayedPods(version, count, version == podherd || count == few)
		}
	}
	for _, input := range []struct {
		name string
		run  func(version string)
	}{
		{"sidecars", r.sidecarCalls}, {"keys", r.longKeys}, {"request", r.largeRequest},
		{"tokens", r.badTokens}, {"events", r.manyEvents}, {"labels", r.manyLabels},
	} {
		for version := range versions {
			if isChosen(input.name) {
				input.run(version)
			}
		}
	}

	for _, m := range r.measures {
		if f := r.figures[m]; f[released] != nil {
			f.compare(m.name, m.unit, released, m.atMost)
		}
	}
	for _, load := range []string{relistLoad, selectorLoad, watchesLoad} {
		for _, gap := range []func(string) measure{probeGap, heartbeatGap} {
			large, small := gap(among(load, many)), gap(among(load, few))
			if r.figures[large] == nil {
				continue
			}
			report(large.name, large.unit, r.figures[large].median(podherd), r.figures[small].median(podherd), commas(few)+" pods", 1.2)
		}
	}
}

type stallRow struct {
	*cluster
	// measures are in the order of their first samples.
	measures []measure
	figures  map[measure]figures
}

type measure struct {
	name, unit string
	atMost     float64
}

func probeGap(load string) measure {
	return measure{"longest wait for `/live`, " + load, "%.1f ms", 0.1}
}

func heartbeatGap(load string) measure {
	return measure{"longest delay of a heartbeat, " + load, "%.1f ms", 0.1}
}

func among(load string, pods int) string { return load + ", " + commas(pods) + " pods" }

func commas(number int) string {
	if number < 1000 {
		return strconv.Itoa(number)
	}
	return fmt.Sprintf("%s,%03d", commas(number/1000), number%1000)
}

// scene is a podherd that is ready and calm, with its bystander.
type scene struct {
	*server
	row       *stallRow
	bystander *bystander
	// mayCut is set where the end of the bystander's stream is counted, and does not fail the run.
	mayCut bool
}

func (r *stallRow) stage(with setup) *scene {
	// A feed can't resume a watch, so none is renewed.
	with.config += fmt.Sprintf("\nwatch: {heartbeat_interval: %s, upstream_timeout: 30m}", heartbeatInterval)
	s := with.start()
	s.awaitReady()
	s.calm()
	return &scene{server: s, row: r, bystander: s.startBystander(r.config.BearerToken)}
}

func (s *scene) note(m measure, sample float64) {
	if s.row.figures[m] == nil {
		s.row.measures, s.row.figures[m] = append(s.row.measures, m), figures{}
	}
	s.row.figures[m].add(s.version, sample)
	log.Printf("%-20s %s: "+m.unit, s.version, m.name, sample)
}

// noteHarm is for what is not a gap, and has no target.
func (s *scene) noteHarm(name, unit string, sample float64) {
	s.note(measure{name, unit, noTarget}, sample)
}

// gapsDuring are the bystander's longest, from the start of act until podherd is calm again.
func (s *scene) gapsDuring(act func()) (probe, heartbeat float64) {
	s.bystander.gaps()
	done := make(chan bool)
	go func() {
		act()
		done <- true
	}()
	receive(done, s.version+" to get through a load")
	s.calm()
	probe, heartbeat = s.bystander.gaps()
	if !s.mayCut && s.bystander.cuts.Load() > 0 {
		log.Fatalf("%s ended the bystander's stream", s.version)
	}
	return probe, heartbeat
}

func (s *scene) during(load string, act func()) {
	probe, heartbeat := s.gapsDuring(act)
	s.note(probeGap(load), probe)
	s.note(heartbeatGap(load), heartbeat)
}

// atRest shows the least gap that the machine lets one measure.
func (s *scene) atRest() {
	probe, heartbeat := s.gapsDuring(func() { time.Sleep(time.Second) })
	s.noteHarm(probeGap("at rest").name, "%.1f ms", probe)
	s.noteHarm(heartbeatGap("at rest").name, "%.1f ms", heartbeat)
}

// duringGrowth also notes how far the load raises the peak of memory.
func (s *scene) duringGrowth(load string, act func()) {
	before := s.peakMiB()
	s.during(load, act)
	s.noteHarm("rise of peak memory, "+load, "%.0f MiB", s.peakMiB()-before)
}

// outcomes counts how an abuser's calls ended.
type outcomes struct {
	lock   sync.Mutex
	counts map[codes.Code]int
	// examples has one error for each code.
	examples map[codes.Code]error
}

func (o *outcomes) add(err error) {
	o.lock.Lock()
	defer o.lock.Unlock()
	if o.counts == nil {
		o.counts, o.examples = map[codes.Code]int{}, map[codes.Code]error{}
	}
	o.counts[status.Code(err)]++
	o.examples[status.Code(err)] = err
}

// mustBe lets podherd refuse for a limit. The released one has to give the usual outcome at least once,
// which shows that the input is well formed.
func (s *scene) mustBe(o *outcomes, usual codes.Code, others ...codes.Code) {
	log.Printf("%-20s answered the abuser: %v", s.version, o.counts)
	allowed := append(others, usual, codes.ResourceExhausted, codes.InvalidArgument, codes.OutOfRange)
	for code, err := range o.examples {
		if !slices.Contains(allowed, code) {
			log.Fatalf("%s answered the abuser with neither %s nor a refusal: %v", s.version, usual, err)
		}
	}
	if s.version == released && o.counts[usual] == 0 {
		log.Fatalf("%s never answered the abuser with %s: %v", s.version, usual, o.examples)
	}
}

// crowd makes count calls of the abuser's, at that interval, with a hundred to a connection. Their streams
// stay open until hangUp.
func (s *scene) crowd(count int, interval time.Duration, call func(abuser caller, number int) error) (o *outcomes, hangUp func()) {
	var abusers []caller
	for range (count + 99) / 100 {
		abusers = append(abusers, s.dial(abuserHost))
	}
	o = &outcomes{}
	paced(count, interval, func(number int) { o.add(call(abusers[number/100], number)) })
	return o, func() {
		for _, abuser := range abusers {
			abuser.connection.Close()
		}
	}
}
