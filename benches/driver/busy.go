package main

import (
	"fmt"
	"log"
	"strconv"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/watch"
)

const (
	// requestMiB is the chart's request.
	requestMiB = 256
	// maxRetained is the default of tasks.max_retained, which a million pods a day reach in 72 minutes.
	maxRetained = 50_000
	podsPerNode = 32
)

// happening is what an Event says about a pod.
type happening struct{ kind, reason, container, message string }

var (
	unscheduled = happening{"Warning", "FailedScheduling", "", "0/3125 nodes are available: 212 Insufficient memory, 2913 Insufficient cpu. " +
		"preemption: 0/3125 nodes are available: 3125 No preemption victims found for incoming pod."}
	unready = happening{"Warning", "Unhealthy", "istio-proxy",
		`Readiness probe failed: Get "http://10.42.17.203:15021/healthz/ready": dial tcp 10.42.17.203:15021: connect: connection refused`}
	stoppingMain    = happening{"Normal", "Killing", "base", "Stopping container base"}
	stoppingSidecar = happening{"Normal", "Killing", "istio-proxy", "Stopping container istio-proxy"}

	// usualEvents are those of each pod. podherd's field selector has the API server leave out most.
	usualEvents = []happening{
		{"Normal", "Scheduled", "", "Successfully assigned the pod to its node"},
		{"Normal", "Pulling", "base", `Pulling image "apache/airflow:3.1.0"`},
		{"Normal", "Pulled", "base", `Successfully pulled image "apache/airflow:3.1.0" in 1.42s (1.42s including waiting)`},
		{"Normal", "Created", "base", "Created container: base"},
		{"Normal", "Started", "base", "Started container base"},
		unready,
		stoppingSidecar,
	}
	// troubledEvents all reach podherd.
	troubledEvents = []happening{unscheduled, unready, stoppingMain, stoppingSidecar}
)

// busy measures memory on a large cluster, all of it replayed. Each figure has a podherd of its own.
func busy(c *cluster) {
	c.measureBusy("of the usual reasons", usualEvents)
	c.measureBusy("that are all warnings or Killing", troubledEvents)
	c.measureRetained()
}

// measureBusy lists half of the Events. The others come with the last short pods, since Events expire in an hour.
func (c *cluster) measureBusy(eventsAre string, ofEachPod []happening) {
	servicePods, eventCount, lives := scaled(100_000), scaled(300_000), scaled(maxRetained*6/5)
	services := c.newServices(max(nodeCount, servicePods/podsPerNode))
	nodes := replay("v1", "Node", services.nodes, func(number int) item { return item{encoded: must(newNode(number).Marshal())} })
	pods := replay("v1", "Pod", servicePods, func(number int) item { return item{encoded: must(services.pod(number).Marshal())} })
	// A fifth of the listed Events are about service pods, and the rest about short pods that went before the start.
	events := replay("v1", "Event", eventCount/2, func(number int) item {
		subject := number / len(ofEachPod)
		about := shortPodReference(lives + subject)
		if subject%5 == 0 {
			about = services.reference(subject)
		}
		return newEvent(about, ofEachPod[number%len(ofEachPod)], firstVersion)
	})
	through, stopReplayer := c.startReplayer(nodes, pods, events)
	defer stopReplayer()
	s := startPodherd(through.kubeconfig)
	defer s.stop()
	firstWithEvents := lives - (eventCount-events.count)/len(ofEachPod)
	churn := c.startShortPods(s, pods, func(number int) {
		if number < firstWithEvents {
			return
		}
		for _, it := range ofEachPod {
			events.send(change{watch.Added, newEvent(shortPodReference(number), it, nextVersion())})
		}
	})
	log.Printf("%d service pods and %d Events listed: %.0f MiB, peak %.0f MiB", servicePods, events.count, s.settledMiB(), s.peakMiB())

	churn.runUpTo(lives)
	settled := s.settledMiB()
	if cached := s.metric("podherd_cached_pods"); cached != servicePods {
		log.Fatalf("podherd has %d pods, not %d", cached, servicePods)
	}
	retained := s.metric("podherd_tasks")
	log.Printf("%d short pods, %d retained: %.0f MiB, peak %.0f MiB, %.0f s of CPU", lives, retained, settled, s.peakMiB(), s.cpu()/1e6)
	measure := fmt.Sprintf("memory with %s service pods, %s retained verdicts and %s Events %s",
		grouped(servicePods), grouped(retained), grouped(eventCount), eventsAre)
	report("peak "+measure, "%.0f MiB", s.peakMiB(), requestMiB, "the chart's request", 1)
	report("settled "+measure, "%.0f MiB", settled, requestMiB, "the chart's request", 1)
}

// measureRetained takes the slope between two counts, on a cluster that has nothing else.
func (c *cluster) measureRetained() {
	few, many := scaled(maxRetained/5), scaled(maxRetained*9/10)
	c.addNodes()
	pods := c.replayRunningPods(0)
	through, stopReplayer := c.startReplayer(pods)
	defer stopReplayer()
	s := startPodherd(through.kubeconfig)
	defer s.stop()
	churn := c.startShortPods(s, pods, func(int) {})
	kibibytesAt := func(count int) float64 {
		churn.runUpTo(count)
		settled := s.settledMiB()
		log.Printf("%d short pods, %d retained: %.1f MiB", count, s.metric("podherd_tasks"), settled)
		return settled * 1024
	}
	before := kibibytesAt(few)
	after := kibibytesAt(many)
	report("memory for each retained verdict", "%.2f KiB", (after-before)/float64(many-few), 1, "the limit", 1)
}

// startShortPods replays pods from creation to deletion, and calls beforeDeletion for each.
func (c *cluster) startShortPods(s *server, pods *replayed, beforeDeletion func(number int)) *churn {
	return s.startChurn(func(number int) {
		for _, at := range []stage{created, running, exited} {
			pods.send(c.trace.change(number, at))
		}
		beforeDeletion(number)
		pods.send(c.trace.change(number, deleted))
	}, func(t task) bool { return t.gone })
}

func shortPodReference(number int) corev1.ObjectReference {
	return corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: namespace, Name: podName(number), UID: uid(number)}
}

func newEvent(about corev1.ObjectReference, what happening, version int) item {
	if what.container != "" {
		about.FieldPath = "spec.containers{" + what.container + "}"
	}
	id, now := uid(about.Name+what.reason+what.container), metav1.NewTime(time.Now())
	event := corev1.Event{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: about.Namespace, Name: about.Name + "." + string(id[:8]+id[28:]), UID: id,
			ResourceVersion: strconv.Itoa(version), CreationTimestamp: now,
		},
		InvolvedObject: about, Type: what.kind, Reason: what.reason, Message: what.message,
		Source: corev1.EventSource{Component: "kubelet"}, ReportingController: "kubelet",
		Count: 1, FirstTimestamp: now, LastTimestamp: now,
	}
	return item{must(event.Marshal()), fields.Set{"type": what.kind, "reason": what.reason, "involvedObject.kind": about.Kind}}
}

// services makes the pods of Deployments out of the recorded one, so they too have an Istio sidecar.
// A Deployment has 20 pods, and a namespace 25 Deployments.
type services struct {
	template *corev1.Pod
	nodes    int
}

const podsPerDeployment, deploymentsPerNamespace = 20, 25

func (c *cluster) newServices(nodes int) services {
	template := c.trace.stored(0, running)
	template.Spec.RestartPolicy = corev1.RestartPolicyAlways
	for _, key := range []string{"dag_id", "task_id", "run_id", "try_number", "cluster-autoscaler.kubernetes.io/safe-to-evict"} {
		delete(template.Annotations, key)
	}
	return services{template, nodes}
}

func (s services) reference(number int) corev1.ObjectReference {
	pod := s.pod(number)
	return corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID}
}

func (s services) pod(number int) *corev1.Pod {
	deployment := number / podsPerDeployment
	team := fmt.Sprint("team-", deployment/deploymentsPerNamespace)
	app, version := fmt.Sprint("checkout-api-", deployment), fmt.Sprintf("2.%d.%d", deployment%40, deployment%7)
	replicaSetUID := uid(app)
	hash := string(replicaSetUID[26:])
	replicaSet := app + "-" + hash

	pod := *s.template
	pod.Namespace = team
	pod.GenerateName = replicaSet + "-"
	pod.Name = fmt.Sprintf("%s%05x", pod.GenerateName, number)
	pod.UID = uid(pod.Name)
	pod.OwnerReferences = []metav1.OwnerReference{
		{APIVersion: "apps/v1", Kind: "ReplicaSet", Name: replicaSet, UID: replicaSetUID, Controller: new(true)},
	}
	pod.Labels = map[string]string{
		"app.kubernetes.io/name":               app,
		"app.kubernetes.io/instance":           app + "-prod",
		"app.kubernetes.io/version":            version,
		"app.kubernetes.io/managed-by":         "Helm",
		"helm.sh/chart":                        "service-" + version,
		"team":                                 team,
		"security.istio.io/tlsMode":            "istio",
		"service.istio.io/canonical-name":      app,
		"service.istio.io/canonical-revision":  version,
		appsv1.DefaultDeploymentUniqueLabelKey: hash,
	}
	pod.Spec.NodeName = newNodeName(number % s.nodes)
	pod.Status.PodIP = fmt.Sprintf("10.%d.%d.%d", 64+number>>16, number>>8&255, number&255)
	pod.Status.PodIPs = []corev1.PodIP{{IP: pod.Status.PodIP}}
	return &pod
}
