// The driver measures one row of the benchmark on the cluster that benches/run started for it.
// Each run's figures go to stderr, and the row's ratios to stdout, as lines of a Markdown table.
package main

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"log"
	"math"
	"slices"
	"time"
)

var (
	work       = flag.String("work", "", "the directory with the peers' programs, also used for data and logs")
	podherdBin = flag.String("podherd", "", "the podherd binary")
	repeats    = flag.Int("repeats", 3, "runs of each contender")
	podCount   = flag.Int("pods", 10_000, "pods in the footprint row, and the scale of most others")
	patience   = flag.Duration("patience", 5*time.Minute, "bounds every wait, so that a contender that misses something fails the run")

	ctx = context.Background()
)

// scaled is a size at the default of -pods, in proportion to the given one.
func scaled(size int) int { return max(1, size**podCount/10_000) }

// sizes are a small count of pods, and one ten times as large.
func sizes() []int { return []int{*podCount / 10, *podCount} }

func main() {
	log.SetFlags(0)
	flag.Parse()
	row := map[string]func(*cluster){
		"footprint":       footprint,
		"events":          events,
		"indexed":         indexed,
		"interfaces":      interfaces,
		"logs":            logs,
		"roll":            roll,
		"latency":         latency,
		"load":            load,
		"growth":          growth,
		"busy":            busy,
		"fanout":          fanout,
		"replicas":        replicas,
		"protect":         protect,
		"drain-simulated": drainSimulated,
		"drain-kubelet":   drainKubelet,
	}[flag.Arg(0)]
	if row == nil || *repeats < 1 || *podCount < 100 {
		log.Fatal("bad arguments; see benches/run --help")
	}
	go guardMemory()
	row(connect())
}

// check ends the run on any error. The kernel then ends the contenders: see start.
func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func receive[T any](from <-chan T, what string) (value T) {
	select {
	case value, ok := <-from:
		if ok {
			return value
		}
		log.Fatalf("the stream ended during the wait for %s", what)
	case <-time.After(*patience):
		log.Fatalf("waited in vain for %s", what)
	}
	return
}

func poll(what string, interval time.Duration, holds func() bool) {
	for deadline := time.Now().Add(*patience); !holds(); time.Sleep(interval) {
		if time.Now().After(deadline) {
			log.Fatalf("waited in vain for %s", what)
		}
	}
}

// figures are the samples of one measure, by contender.
type figures map[string][]float64

func (f figures) add(contender string, sample float64) { f[contender] = append(f[contender], sample) }

func (f figures) median(contender string) float64 { return quantile(f[contender], 0.5) }

// best is whichever of the contenders has the lowest median.
func (f figures) best(contenders ...string) string {
	return slices.MinFunc(contenders, func(a, b string) int { return cmp.Compare(f.median(a), f.median(b)) })
}

// mustBePositive is for differences, which a noisy machine can turn into nonsense.
func (f figures) mustBePositive() {
	for contender := range f {
		if f.median(contender) <= 0 {
			log.Fatalf("the figure for %s is lost in the noise; try more -pods, or a quieter machine", contender)
		}
	}
}

func quantile(samples []float64, q float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	whole, fraction := math.Modf(q * float64(len(sorted)-1))
	low, high := sorted[int(whole)], sorted[min(int(whole)+1, len(sorted)-1)]
	return low + fraction*(high-low)
}

// grouped writes a count with commas.
func grouped(count int) string {
	if count < 1000 {
		return fmt.Sprint(count)
	}
	return fmt.Sprintf("%s,%03d", grouped(count/1000), count%1000)
}

const noTarget = 0

// compare prints podherd's median against a peer's. unit is a format, such as "%.0f ms".
func (f figures) compare(measure, unit, peer string, atMost float64) {
	report(measure, unit, f.median(podherd), f.median(peer), peer, atMost)
}

func report(measure, unit string, ours, theirs float64, against string, atMost float64) {
	target, outcome := fmt.Sprintf("≤ %.3g", atMost), "met"
	if atMost == noTarget {
		target, outcome = "none", ""
	} else if !(ours <= atMost*theirs) {
		outcome = "**missed**"
	}
	ratio := ""
	if theirs != 0 {
		ratio = fmt.Sprintf("%.3f", ours/theirs)
	}
	fmt.Printf("| %s | "+unit+" | "+unit+", %s | %s | %s | %s |\n", measure, ours, theirs, against, ratio, target, outcome)
}
