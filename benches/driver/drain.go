package main

import (
	"fmt"
	"log"
	"os"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"

	"podherd.dev/benches/pods"
)

const (
	drainPods = 100
	kubectl   = "kubectl drain"
	bare      = "bare evictions"
)

func drainKubelet(c *cluster) {
	took := c.timeDrains(os.Getenv("PODHERD_TEST_NODE"), os.Getenv("PODHERD_TEST_IMAGE"))
	took.compare("drain of 100 pods, real kubelet", "%.1f s", bare, 1.1)
	took.compare("drain of 100 pods, real kubelet", "%.1f s", kubectl, 1)
}

func drainSimulated(c *cluster) {
	c.addNodes()
	c.simulateKubelet()
	took := c.timeDrains(nodeName(0), "unused")
	took.compare("drain of 100 pods, simulated node", "%.2f s", kubectl, 0.2)
	took.compare("drain of 100 pods, simulated node", "%.2f s", bare, noTarget)
}

// timeDrains fills the node for each contender in turn, and times it from the call to its return.
func (c *cluster) timeDrains(node, image string) figures {
	took, contenders := figures{}, []string{podherd, bare, kubectl}
	for round := range *repeats {
		for turn := range contenders {
			// A node's first drain is unlike its later ones, so the order rotates.
			name := contenders[(round+turn)%len(contenders)]
			if name == kubectl && len(took[name]) > 0 {
				continue // Its own rate limit sets its time.
			}
			c.fill(node, image)
			drain, stop := c.drainer(name, node)
			began := time.Now()
			drain()
			seconds := time.Since(began).Seconds()
			if left := len(c.listPods().Items); left > 0 {
				log.Fatalf("%s returned with %d pods left", name, left)
			}
			log.Printf("%-16s %5.2f s", name, seconds)
			took.add(name, seconds)
			c.setCordon(node, false)
			stop()
		}
	}
	return took
}

func (c *cluster) drainer(name, node string) (drain, stop func()) {
	switch name {
	case podherd:
		s := startPodherd(c.kubeconfig)
		s.subscribe(func(task) {})
		return func() { runCommand(s.cli("drain", node)...) }, s.stop
	case kubectl:
		return func() { runCommand(c.kubectl("drain", node)...) }, func() {}
	default:
		return func() { c.evictAll(node) }, func() {}
	}
}

// evictAll is the least that a drain can do: cordon, evict every pod at once, and watch them go.
func (c *cluster) evictAll(node string) {
	c.setCordon(node, true)
	list := c.listPods()
	// The API server may close a watch at any time, so this one resumes.
	source := cache.NewListWatchFromClient(c.RESTClient, "pods", namespace, fields.Everything())
	events := must(watchtools.NewRetryWatcherWithContext(ctx, list.ResourceVersion, source))
	defer events.Stop()
	var evictions sync.WaitGroup
	defer evictions.Wait()
	for _, pod := range list.Items {
		eviction := &policyv1.Eviction{ObjectMeta: metav1.ObjectMeta{Name: pod.Name, Namespace: namespace}}
		eviction.SetGroupVersionKind(policyv1.SchemeGroupVersion.WithKind("Eviction"))
		evictions.Go(func() { do(onPods(c.Post()).Name(pod.Name).SubResource("eviction").Body(eviction)) })
	}
	for left := len(list.Items); left > 0; {
		if receive(events.ResultChan(), "evicted pods to go").Type == watch.Deleted {
			left--
		}
	}
}

// fill runs a ReplicaSet's pods that exit on SIGTERM. No controller replaces them, and no budget covers them.
func (c *cluster) fill(node, image string) {
	for number := range drainPods {
		do(onPods(c.Post()).Body(&corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("web-", number), OwnerReferences: []metav1.OwnerReference{
				{APIVersion: "apps/v1", Kind: "ReplicaSet", Name: "web", UID: "web", Controller: new(true)},
			}},
			Spec: corev1.PodSpec{NodeName: node, Containers: []corev1.Container{{
				Name: "web", Image: image, ImagePullPolicy: corev1.PullNever,
				Command: []string{"sh", "-c", "trap 'exit 0' TERM; sleep 3600 & wait"},
			}}},
		}))
	}
	poll("the pods to run", 500*time.Millisecond, func() bool {
		var list corev1.PodList
		check(onPods(c.Get()).Param("fieldSelector", "status.phase=Running").Do(ctx).Into(&list))
		return len(list.Items) == drainPods
	})
	time.Sleep(2 * time.Second)
}

// simulateKubelet runs each pod at once, and removes it as soon as it is asked to stop.
func (c *cluster) simulateKubelet() {
	check(pods.Inform(ctx, c.RESTClient, pods.Stock, func(pod *corev1.Pod, gone bool) {
		switch grace := pod.DeletionGracePeriodSeconds; {
		case grace == nil && pod.Status.Phase == corev1.PodPending:
			const status = `{"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}`
			go do(onPods(c.Patch(types.MergePatchType)).Name(pod.Name).SubResource("status").Body([]byte(status)))
		case grace != nil && *grace > 0 && !gone:
			go func() {
				if err := c.finalDelete(pod.Name).Do(ctx).Error(); !apierrors.IsNotFound(err) {
					check(err)
				}
			}()
		}
	}))
}

func (c *cluster) listPods() (list corev1.PodList) {
	check(onPods(c.Get()).Do(ctx).Into(&list))
	return list
}

func (c *cluster) setCordon(node string, on bool) {
	do(c.Patch(types.MergePatchType).Resource("nodes").Name(node).Body(fmt.Appendf(nil, `{"spec": {"unschedulable": %t}}`, on)))
}
