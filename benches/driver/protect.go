package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	admission "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/yaml"
)

const (
	allowAll  = "a webhook that allows everything"
	noWebhook = "no webhook"
	frozen    = "frozen"
	killed    = "killed"
	// podsPerTurn is one pod for each last digit. In each turn, every contender gets one status write.
	podsPerTurn = 10
)

// lastDigit of a pod's name says who is asked about its status, so that the contenders alternate write by write.
var lastDigit = map[string]int{podherd: 1, allowAll: 2, noWebhook: 3}

// allowed counts the peer's answers. Since the API server fails open, nothing else shows that it was asked.
var allowed atomic.Int64

// protect times the status write that ends a pod, and a drain, under the chart's webhook configurations.
func protect(c *cluster) {
	c.addNodes()
	peer := serveAllowAll()
	turns := 40 * *repeats
	for index, phase := range []corev1.PodPhase{corev1.PodSucceeded, corev1.PodFailed} {
		took := c.timeEndings(peer, index*turns, turns, phase)
		measure := map[corev1.PodPhase]string{corev1.PodSucceeded: "a success", corev1.PodFailed: "a corrected phase"}[phase]
		took.compare("status write, "+measure+", p50", "%.1f ms", allowAll, 1.2)
		report("status write, "+measure+", p99", "%.1f ms", quantile(took[podherd], 0.99), quantile(took[allowAll], 0.99), allowAll, noTarget)
		took.compare("status write, "+measure+", p50", "%.1f ms", noWebhook, noTarget)
	}

	turn := 2 * turns
	c.compareWhileDown(peer, "status write", "%.1f ms", func() float64 {
		turn++
		number := turn*podsPerTurn + lastDigit[podherd]
		c.seedRunning(number)
		return c.timeEnding(number, corev1.PodSucceeded)
	})

	do(onPods(c.Delete()).Param("gracePeriodSeconds", "0"))
	c.simulateKubelet()
	c.compareWhileDown(peer, "drain of 100 pods by bare evictions, simulated node", "%.2f s", func() float64 {
		c.fill(nodeName(0), "unused")
		defer c.setCordon(nodeName(0), false)
		began := time.Now()
		c.evictAll(nodeName(0))
		return time.Since(began).Seconds()
	})
}

// timeEndings ends running pods with exit 0. For podherd to make that phase Failed, they are deleted first.
func (c *cluster) timeEndings(peer string, firstTurn, turns int, phase corev1.PodPhase) figures {
	contenders := []string{podherd, allowAll, noWebhook}
	var numbers []int
	for turn := range turns {
		for _, name := range contenders {
			numbers = append(numbers, (firstTurn+turn)*podsPerTurn+lastDigit[name])
		}
	}
	c.seedRunning(numbers...)
	s := c.startProtector(peer)
	defer s.stop()
	var terminating atomic.Int64
	s.subscribe(func(t task) {
		if t.state == stateTerminating {
			terminating.Add(1)
		}
	})
	if phase == corev1.PodFailed {
		for _, number := range numbers {
			do(onPods(c.Delete()).Name(podName(number)).Param("gracePeriodSeconds", "3600"))
		}
		poll("podherd to see the deletions", 100*time.Millisecond, func() bool { return terminating.Load() >= int64(len(numbers)) })
	}
	s.calm()

	took := figures{}
	allowed.Store(0)
	for turn := range turns {
		for place := range contenders {
			name, expected := contenders[(turn+place)%len(contenders)], corev1.PodSucceeded
			if name == podherd {
				expected = phase
			}
			took.add(name, c.timeEnding((firstTurn+turn)*podsPerTurn+lastDigit[name], expected))
			time.Sleep(writeInterval)
		}
	}
	if allowed.Load() < int64(turns) {
		log.Fatalf("%s was asked %d times in %d turns", allowAll, allowed.Load(), turns)
	}
	return took
}

func (c *cluster) seedRunning(numbers ...int) {
	for batch := range slices.Chunk(numbers, 50) {
		var puts []operation
		for _, number := range batch {
			puts = append(puts, putPod(number, c.trace.encoded(number, running)))
		}
		c.awaitCache(batch[0], transact(puts...))
	}
}

// timeEnding writes the phase Succeeded, and returns the milliseconds until the API server has answered.
func (c *cluster) timeEnding(number int, expected corev1.PodPhase) float64 {
	write, began := c.statusWrite(number, stopped), time.Now()
	result := write.Do(ctx)
	took := time.Since(began)
	var stored corev1.Pod
	if check(result.Into(&stored)); stored.Status.Phase != expected {
		log.Fatalf("%s has the phase %s, not %s", stored.Name, stored.Status.Phase, expected)
	}
	return took.Seconds() * 1e3
}

// compareWhileDown takes a measure with podherd frozen, then with it killed, and then with the namespace unprotected.
func (c *cluster) compareWhileDown(peer, measure, unit string, take func() float64) {
	s, took := c.startProtector(peer), figures{}
	sample := func(state string) {
		for range *repeats {
			took.add(state, take())
		}
		log.Printf("%s, %s: %.2f", measure, state, took[state])
	}
	check(s.Process.Signal(syscall.SIGSTOP))
	sample(frozen)
	s.stop()
	sample(killed)
	c.labelProtected(false)
	sample(noWebhook)
	for _, state := range []string{frozen, killed} {
		report(measure+", podherd "+state, unit, took.median(state), took.median(noWebhook), noWebhook, noTarget)
	}
}

func (c *cluster) labelProtected(on bool) {
	label := fmt.Appendf(nil, `{"metadata": {"labels": {"podherd.dev/protect": "%t"}}}`, on)
	do(c.Patch(types.MergePatchType).Resource("namespaces").Name(namespace).Body(label))
}

// startProtector returns once the API server calls the new podherd.
func (c *cluster) startProtector(peer string) *server {
	address := freeAddresses(1)[0]
	c.labelProtected(true)
	s := setup{kubeconfig: c.kubeconfig, webhooks: address}.start()
	c.register(address, peer)
	// podherd refuses this dry run.
	const probe = `{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "absent", "annotations": {"podherd.dev/probe": ""}}}`
	poll("the API server to call podherd", 100*time.Millisecond, func() bool {
		eviction := onPods(c.Post()).Name("absent").SubResource("eviction").Param("dryRun", "All")
		return apierrors.IsTooManyRequests(eviction.SetHeader("Content-Type", "application/json").Body([]byte(probe)).Do(ctx).Error())
	})
	return s
}

// register applies the chart's two entries for protected namespaces, with URLs in place of the Service.
func (c *cluster) register(address, peer string) {
	rendered := must(exec.Command("helm", "template", "podherd", "deploy/chart", "--kube-version", "1.34.3",
		"--show-only", "templates/protect.yaml", "--set", "image.repository=unused,protect.enabled=true,protect.tls.secretName=unused",
		"--set-file", "protect.tls.caBundle="+clusterFile("ca.crt")).Output())
	for documents := yaml.NewYAMLToJSONDecoder(bytes.NewReader(rendered)); ; {
		// The validating kind has no other fields.
		var configuration admission.MutatingWebhookConfiguration
		err := documents.Decode(&configuration)
		if err == io.EOF {
			return
		}
		check(err)
		if len(configuration.Webhooks) == 0 {
			continue
		}
		entry := configuration.Webhooks[0]
		configuration.Webhooks = []admission.MutatingWebhook{calling(address, entry)}
		if strings.HasPrefix(configuration.Kind, "Mutating") {
			configuration.Webhooks = []admission.MutatingWebhook{
				forPodsOf(podherd, calling(address, entry)), forPodsOf(allowAll, calling(peer, entry)),
			}
		}
		check(os.WriteFile(clusterFile("webhooks.json"), must(json.Marshal(configuration)), 0o600))
		runCommand(c.kubectl("apply", "-f", clusterFile("webhooks.json"))...)
	}
}

func calling(address string, entry admission.MutatingWebhook) admission.MutatingWebhook {
	entry.ClientConfig.URL = new("https://" + address + *entry.ClientConfig.Service.Path)
	entry.ClientConfig.Service = nil
	return entry
}

func forPodsOf(contender string, entry admission.MutatingWebhook) admission.MutatingWebhook {
	digit := lastDigit[contender]
	entry.Name = fmt.Sprint(digit, ".", entry.Name)
	condition := admission.MatchCondition{Name: "turn", Expression: fmt.Sprintf("request.name.endsWith('%d')", digit)}
	entry.MatchConditions = append(slices.Clone(entry.MatchConditions), condition)
	return entry
}

// serveAllowAll starts the least that a webhook can be: it reads a request's UID, and allows.
func serveAllowAll() (address string) {
	allow := func(answer http.ResponseWriter, request *http.Request) {
		var review struct{ Request struct{ UID string } }
		check(json.NewDecoder(request.Body).Decode(&review))
		answer.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(answer, `{"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": {"uid": %q, "allowed": true}}`,
			review.Request.UID)
		allowed.Add(1)
	}
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go func() {
		check(http.ServeTLS(listener, http.HandlerFunc(allow), clusterFile("apiserver.crt"), clusterFile("apiserver.key")))
	}()
	return listener.Addr().String()
}
