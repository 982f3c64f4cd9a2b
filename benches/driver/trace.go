package main

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"

	"podherd.dev/benches/pods"
)

const (
	namespace = "batch"
	nodeCount = 100
	traceFile = "tests/traces/airflow-istio-worker.jsonl"
)

// stage is an index into the recorded versions of an Airflow worker pod with an Istio sidecar.
type stage int

const (
	created     stage = 0
	taken       stage = 2
	initialized stage = 3
	running     stage = 4
	exited      stage = 5
	deleting    stage = 6
	stopped     stage = 8
	deleted     stage = 10
)

// Placeholders are as long as their values, so that they can be replaced inside protobuf.
const (
	numberMark  = "#number"
	nodeMark    = "#nd"
	versionMark = "#version"
	uidMark     = "#uid################################"
)

// trace holds each recorded version in protobuf, with placeholders for what tells pods apart.
type trace struct{ succeeding, failing [][]byte }

func readTrace() (versions trace) {
	now := time.Now().UTC().Format(`"` + time.RFC3339 + `"`)
	text := regexp.MustCompile(`"\d{4}-\d\d-\d\dT[\d:]{8}Z"`).ReplaceAll(must(os.ReadFile(traceFile)), []byte(now))
	text = bytes.ReplaceAll(text, []byte("airflow-istio-worker"), []byte(namePrefix+numberMark))
	text = bytes.ReplaceAll(text, []byte("load_orders"), []byte("load_orders_"+numberMark))
	for line := range bytes.Lines(text) {
		var header struct{ Object struct{ Kind string } }
		if check(json.Unmarshal(line, &header)); header.Object.Kind != "Pod" {
			continue
		}
		var event struct{ Object corev1.Pod }
		check(json.Unmarshal(line, &event))
		pod := &event.Object
		pod.UID, pod.ResourceVersion = uidMark, versionMark
		if pod.Spec.NodeName != "" {
			pod.Spec.NodeName = "node-" + nodeMark
		}
		versions.succeeding = append(versions.succeeding, must(pod.Marshal()))
		if exit := pods.Main(pod).Terminated; exit != nil {
			exit.ExitCode, exit.Reason = failureCode, "Error"
		}
		if pod.Status.Phase == corev1.PodSucceeded {
			pod.Status.Phase = corev1.PodFailed
		}
		versions.failing = append(versions.failing, must(pod.Marshal()))
	}
	return versions
}

const namePrefix = "daily-sales-load-orders-"

func podName(number int) string { return fmt.Sprintf("%s%07d", namePrefix, number) }
func podNumber(name string) int { return must(strconv.Atoi(strings.TrimPrefix(name, namePrefix))) }

func newNodeName(number int) string { return fmt.Sprintf("node-%03d", number) }

// nodeName is that of the node of the pod with this number.
func nodeName(number int) string { return newNodeName(number % nodeCount) }

func uid(of any) types.UID {
	id := sha256.Sum256(fmt.Append(nil, of))
	return types.UID(fmt.Sprintf("%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:16]))
}

const failureCode = 3

// exitCode fails every tenth task, so that a contender can't be right by guessing.
func exitCode(number int) int32 {
	if number%10 == 0 {
		return failureCode
	}
	return 0
}

// encoded is one pod at one stage, as the API server would store it.
func (t trace) encoded(number int, at stage) []byte { return t.atVersion(number, at, firstVersion) }

func (t trace) atVersion(number int, at stage, version int) []byte {
	template := t.succeeding[at]
	if exitCode(number) != 0 {
		template = t.failing[at]
	}
	pod := bytes.ReplaceAll(template, []byte(numberMark), fmt.Appendf(nil, "%07d", number))
	copy(pod[bytes.Index(pod, []byte(uidMark)):], uid(number))
	copy(pod[bytes.Index(pod, []byte(versionMark)):], strconv.Itoa(version))
	if node := bytes.Index(pod, []byte("node-"+nodeMark)); node >= 0 {
		copy(pod[node:], nodeName(number))
	}
	return pod
}

// change takes one pod to a stage, on a replaying server.
func (t trace) change(number int, at stage) change {
	kind := watch.Modified
	switch at {
	case created:
		kind = watch.Added
	case deleted:
		kind = watch.Deleted
	}
	return change{kind, item{encoded: t.atVersion(number, at, nextVersion())}}
}

func (t trace) stored(number int, at stage) *corev1.Pod { return decodePod(t.encoded(number, at)) }

func decodePod(encoded []byte) *corev1.Pod {
	var pod corev1.Pod
	check(pod.Unmarshal(encoded))
	return &pod
}

// manifest is one pod at one stage, as a client would write it.
func (t trace) manifest(number int, at stage) *corev1.Pod {
	pod := t.stored(number, at)
	pod.UID, pod.ResourceVersion, pod.ManagedFields = "", "", nil
	pod.DeletionTimestamp, pod.DeletionGracePeriodSeconds = nil, nil
	return pod
}
