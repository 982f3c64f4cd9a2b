package main

import (
	"fmt"
	"net/http"
	"strings"
)

const logLine = "[2026-12-24T00:00:07.412+0000] {load_orders.py:118} INFO - Loaded a batch of 500 orders into the warehouse\n"

// logs times the reading of a whole log. The replaying server plays the kubelet, for podherd and for kubectl.
func logs(c *cluster) {
	c.addNodes()
	c.seed(1, running)
	for _, size := range sizes() {
		lines := size * 50
		through, stopReplayer := c.startReplayer(podLog(strings.Repeat(logLine, lines)))
		s := startPodherd(through.kubeconfig)
		s.mustSubscribe(1, func(task) {})
		ours := timeCommand(s.cli("logs", "-n", namespace, podName(0)), logLine, lines)
		theirs := timeCommand(through.kubectl("logs", "-n", namespace, podName(0)), logLine, lines)
		measure := fmt.Sprintf("`podherd logs`, %s lines, simulated kubelet", grouped(lines))
		report(measure, "%.0f ms", ours.took, theirs.took, "`kubectl logs`", noTarget)
		s.stop()
		stopReplayer()
	}
}

// podLog is the log of every pod.
type podLog string

func (podLog) path() string { return "/api/v1/namespaces/{namespace}/pods/{name}/log" }

func (l podLog) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	strings.NewReader(string(l)).WriteTo(w)
}
