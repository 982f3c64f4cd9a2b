// Package pods watches pods with client-go, in the ways that podherd is compared with.
package pods

import (
	"context"
	"errors"
	"os"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"
)

// The kinds of informer. Each builds on the one before.
const (
	// Stock keeps whole pods.
	Stock = "stock"
	// HTTP1 does without HTTP/2, which costs more for each event.
	HTTP1 = "HTTP/1.1"
	// Stripped has a transform that drops what podherd drops.
	Stripped = "stripped"
	// Paged also lists in pages and strips each, so that it never holds all the pods whole.
	Paged = "paged"
)

// Config names the throwaway cluster, and never the current kube context.
func Config() (*rest.Config, error) {
	path := os.Getenv("PODHERD_TEST_KUBECONFIG")
	if path == "" {
		return nil, errors.New("PODHERD_TEST_KUBECONFIG is not set; use benches/run")
	}
	return clientcmd.BuildConfigFromFlags("", path)
}

// Client has client-go's cheapest settings: protobuf, no gzip, no rate limit and a small scheme.
func Client(config *rest.Config, kind string) (*rest.RESTClient, error) {
	scheme := runtime.NewScheme()
	if err := errors.Join(corev1.AddToScheme(scheme), policyv1.AddToScheme(scheme)); err != nil {
		return nil, err
	}
	config = rest.CopyConfig(config)
	config.APIPath, config.GroupVersion = "/api", &corev1.SchemeGroupVersion
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	config.ContentType = runtime.ContentTypeProtobuf
	config.DisableCompression = true
	config.QPS = -1
	if kind != Stock {
		config.NextProtos = []string{"http/1.1"}
	}
	return rest.RESTClientFor(config)
}

// Inform passes every version of every pod to handle, one at a time, until ctx ends.
// It returns once handle has had the first list.
func Inform(ctx context.Context, client *rest.RESTClient, kind string, handle func(pod *corev1.Pod, gone bool)) error {
	source := cache.NewListWatchFromClient(client, "pods", metav1.NamespaceAll, fields.Everything())
	if kind == Paged {
		source.ListWithContextFunc = inStrippedPages(source.ListWithContextFunc)
	}
	informer := cache.NewSharedIndexInformer(source, &corev1.Pod{}, 0, nil)
	if kind == Stripped || kind == Paged {
		if err := informer.SetTransform(func(pod any) (any, error) { return strip(pod.(*corev1.Pod)), nil }); err != nil {
			return err
		}
	}
	handler, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    func(pod any) { handle(pod.(*corev1.Pod), false) },
		UpdateFunc: func(_, pod any) { handle(pod.(*corev1.Pod), false) },
		DeleteFunc: func(pod any) {
			if unseen, ok := pod.(cache.DeletedFinalStateUnknown); ok {
				pod = unseen.Obj
			}
			handle(pod.(*corev1.Pod), true)
		},
	})
	if err != nil {
		return err
	}
	go informer.RunWithContext(ctx)
	if !cache.WaitForCacheSync(ctx.Done(), handler.HasSynced) {
		return ctx.Err()
	}
	return nil
}

// Main is the state of the container that does an Airflow task's work.
func Main(pod *corev1.Pod) corev1.ContainerState {
	for _, status := range pod.Status.ContainerStatuses {
		if status.Name == "base" {
			return status.State
		}
	}
	return corev1.ContainerState{}
}

func inStrippedPages(list cache.ListWithContextFunc) cache.ListWithContextFunc {
	return func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		// At version 0 the API server ignores the page size.
		options.ResourceVersion = ""
		page, err := list(ctx, options)
		if err != nil {
			return nil, err
		}
		items := page.(*corev1.PodList).Items
		for i := range items {
			strip(&items[i])
		}
		return page, nil
	}
}

func strip(pod *corev1.Pod) *corev1.Pod {
	pod.ManagedFields = nil
	for key := range pod.Annotations {
		if key != "dag_id" && key != "task_id" && key != "run_id" && key != "try_number" {
			delete(pod.Annotations, key)
		}
	}
	spec, status := &pod.Spec, &pod.Status
	spec.Volumes, spec.Tolerations, spec.SecurityContext = nil, nil, nil
	for _, containers := range [][]corev1.Container{spec.InitContainers, spec.Containers} {
		for i, it := range containers {
			containers[i] = corev1.Container{Name: it.Name, Image: it.Image, RestartPolicy: it.RestartPolicy}
		}
	}
	for _, statuses := range [][]corev1.ContainerStatus{status.InitContainerStatuses, status.ContainerStatuses} {
		for i, it := range statuses {
			statuses[i] = corev1.ContainerStatus{
				Name: it.Name, State: it.State, LastTerminationState: it.LastTerminationState, RestartCount: it.RestartCount,
			}
		}
	}
	return pod
}
