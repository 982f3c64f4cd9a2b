package main

import (
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"podherd.dev/benches/pods"
)

// cluster is the throwaway control plane. The driver plays its scheduler and its kubelets.
type cluster struct {
	*rest.RESTClient
	config     *rest.Config
	kubeconfig string
	trace      trace
}

func connect() *cluster {
	config := must(pods.Config())
	c := &cluster{must(pods.Client(config, pods.Stock)), config, os.Getenv("PODHERD_TEST_KUBECONFIG"), readTrace()}
	do(c.Post().Resource("namespaces").Body(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: namespace}}))
	return c
}

func do(request *rest.Request) { check(request.Do(ctx).Error()) }

func onPods(request *rest.Request) *rest.Request {
	return request.Namespace(namespace).Resource("pods")
}

func clusterFile(name string) string {
	return filepath.Join(os.Getenv("PODHERD_TEST_CLUSTER_DIR"), name)
}

// controlPlaneCPU is what kube-apiserver or etcd has used so far, in microseconds.
func controlPlaneCPU(program string) float64 {
	return cpuOf(int(procField(clusterFile(program+".pid"), "")))
}

// kubeconfigVia leads to a server of the driver's own, with the same certificate and token.
func (c *cluster) kubeconfigVia(address string) string {
	config, path := must(clientcmd.LoadFromFile(c.kubeconfig)), clusterFile("kubeconfig-via")
	for _, cluster := range config.Clusters {
		cluster.Server = "https://" + address
	}
	check(clientcmd.WriteToFile(*config, path))
	return path
}

func (c *cluster) addNodes() {
	for number := range nodeCount {
		do(c.Post().Resource("nodes").Body(newNode(number)))
	}
}

func newNode(number int) *corev1.Node {
	name := newNodeName(number)
	return &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, UID: uid(name), Labels: map[string]string{
			corev1.LabelHostname:           name,
			corev1.LabelTopologyRegion:     "us-east-1",
			corev1.LabelTopologyZone:       "us-east-1a",
			corev1.LabelInstanceTypeStable: "m7i.8xlarge",
		}},
		Spec: corev1.NodeSpec{ProviderID: fmt.Sprintf("aws:///us-east-1a/i-%017x", number)},
		Status: corev1.NodeStatus{
			Addresses:  []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: fmt.Sprintf("10.0.%d.%d", number/250, number%250+1)}},
			Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}},
		},
	}
}

func (c *cluster) statusWrite(number int, at stage) *rest.Request {
	return onPods(c.Put()).Name(podName(number)).SubResource("status").Body(c.trace.manifest(number, at))
}

func (c *cluster) finalDelete(name string) *rest.Request {
	return onPods(c.Delete()).Name(name).Param("gracePeriodSeconds", "0")
}

// eventsPerLife is one for each write of live, and two for its last.
const eventsPerLife = 10

// live takes one pod through the recorded life.
func (c *cluster) live(number int, pause time.Duration) {
	name := podName(number)
	binding := &corev1.Binding{ObjectMeta: metav1.ObjectMeta{Name: name}, Target: corev1.ObjectReference{Name: nodeName(number)}}
	for _, write := range []*rest.Request{
		onPods(c.Post()).Body(c.trace.manifest(number, created)),
		onPods(c.Post()).Name(name).SubResource("binding").Body(binding),
		c.statusWrite(number, taken),
		c.statusWrite(number, initialized),
		c.statusWrite(number, running),
		c.statusWrite(number, exited),
		onPods(c.Delete()).Name(name),
		c.statusWrite(number, stopped),
		c.finalDelete(name),
	} {
		do(write)
		time.Sleep(pause)
	}
}

// paced starts act(0), act(1) and so on by the clock, however long each takes, and waits for all.
func paced(count int, interval time.Duration, act func(number int)) {
	var acts sync.WaitGroup
	began := time.Now()
	for number := range count {
		time.Sleep(time.Until(began.Add(time.Duration(number) * interval)))
		acts.Go(func() { act(number) })
	}
	acts.Wait()
}
