package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// interfaces times the commands and the clients, which share the pods and the podherd of each size.
func interfaces(c *cluster) {
	c.addNodes()
	for _, count := range sizes() {
		// The first pod has ended, for the waits.
		c.seed(count, running)
		c.seed(1, stopped)
		c.seedCronJobs(count)
		s := startPodherd(c.kubeconfig)
		s.mustSubscribe(count, func(task) {})
		s.settledCPU()
		c.measureCommands(s, count)
		c.measureClients(s, count)
		s.stop()
	}
}

func (c *cluster) measureCommands(s *server, count int) {
	of := func(count int, what string) string { return fmt.Sprintf(", %s %s", grouped(count), what) }
	table := timeCommand(s.cli("get", "-A"), namePrefix, count)
	asJSON := timeCommand(s.cli("get", "-A", "-o", "json"), `"uid"`, count)
	manifests := timeCommand(c.kubectl("get", "pods", "-A", "-o", "json"), `"kind": "Pod"`, count)
	report("CPU of `podherd get -o json`"+of(count, "pods"), "%.0f ms", asJSON.cpu, table.cpu, "the table", 2)
	report("CPU of `podherd get -o json`"+of(count, "pods"), "%.0f ms", asJSON.cpu, manifests.cpu, "`kubectl get pods -o json`", 0.5)

	// All the pods would be more than explain reads.
	listed, lives := count/5, max(1, count/50)
	compareExplain(s, "a list", c.listAsJSON(listed), listed)
	compareExplain(s, "a recorded watch", c.watchAsJSON(lives), lives)

	list := func(kind, what string, count int) {
		ours := timeCommand(s.cli("get", "-A", kind+"/"), cronJobPrefix, count)
		theirs := timeCommand(c.kubectl("get", "-A", kind), cronJobPrefix, count)
		report("`podherd get "+kind+"/`"+of(count, what), "%.0f ms", ours.took, theirs.took, "`kubectl get "+kind+"`", noTarget)
	}
	list("job", "Jobs", count)
	list("cronjob", "CronJobs", count/runsPerCronJob)

	doctor := timeCommand(s.cli("doctor", "-A"), "\n", 1)
	report("`podherd doctor`"+of(count, "pods"), "%.0f ms", doctor.took, table.took, "`podherd get`", noTarget)
}

func compareExplain(s *server, form string, input []byte, pods int) {
	file := filepath.Join(s.directory, "input.json")
	check(os.WriteFile(file, input, 0o600))
	explain := timeCommand([]string{*podherdBin, "explain", file}, namePrefix, pods)
	jq := timeCommand([]string{"jq", ".", file}, `"kind": "Pod"`, pods)
	report(fmt.Sprintf("`podherd explain`, %s of %d MiB", form, len(input)>>20), "%.0f ms", explain.took, jq.took, "`jq .`", 1)
}

// listAsJSON is what kubectl would print for that many pods.
func (c *cluster) listAsJSON(count int) []byte {
	var items []*corev1.Pod
	for number := range count {
		pod := c.trace.stored(number, running)
		pod.APIVersion, pod.Kind, pod.ManagedFields = "v1", "Pod", nil
		items = append(items, pod)
	}
	return must(json.MarshalIndent(map[string]any{"apiVersion": "v1", "kind": "List", "items": items}, "", "    "))
}

// watchAsJSON has each event of that many lives on a line.
func (c *cluster) watchAsJSON(lives int) []byte {
	var lines bytes.Buffer
	for _, event := range c.record(0, lives) {
		pod := decodePod(event.encoded)
		pod.APIVersion, pod.Kind = "v1", "Pod"
		check(json.NewEncoder(&lines).Encode(map[string]any{"type": event.kind, "object": pod}))
	}
	return lines.Bytes()
}

// measureClients runs a program for each language, which prints a measure's name and one sample on each line.
func (c *cluster) measureClients(s *server, count int) {
	measure := func(program ...string) figures {
		var output bytes.Buffer
		runTo(&output, append(program, s.address, strconv.Itoa(count), namespace, podName(0), jobName(0))...)
		samples := figures{}
		for line := range strings.Lines(output.String()) {
			name, sample, _ := strings.Cut(strings.TrimSpace(line), ": ")
			samples.add(name, must(strconv.ParseFloat(sample, 64)))
		}
		for name := range samples {
			log.Printf("%-24s %8.2f, the median of %d", name, samples.median(name), len(samples[name]))
		}
		return samples
	}
	compare := func(samples figures, measure, unit, ours, theirs string, atMost float64) {
		report(fmt.Sprintf("%s, %s pods", measure, grouped(count)), unit, samples.median(ours), samples.median(theirs), theirs, atMost)
	}

	inPython := measure(filepath.Join(*work, "venv/bin/python"), "benches/clients.py")
	compare(inPython, "Python's watch, for each task", "%.1f µs", "watch", "`list_tasks`", 4)
	compare(inPython, "Python's watch, for each task", "%.1f µs", "watch", "the Kubernetes client's watch", 0.05)
	compare(inPython, "Python's asyncio watch, for each task", "%.1f µs", "asyncio watch", "`list_tasks`", 4)
	compare(inPython, "Python's `wait_for_job` on an ended Job", "%.1f ms", "job", "`wait_for` by name", 2)
	compare(inPython, "Python's `wait_for` by key on an ended task", "%.1f ms", "key", "`wait_for` by name", noTarget)

	classPath := "clients/jvm/client/target/classes:clients/jvm/client/target/test-classes:" + string(must(os.ReadFile(filepath.Join(*work, "classpath"))))
	inJava := measure("java", "--class-path", classPath, "dev.podherd.bench.Timings")
	compare(inJava, "Java's watch, for each task", "%.1f µs", "watch", "`listTasks`", 4)
	compare(inJava, "Java's `waitForJob` on an ended Job", "%.1f ms", "job", "`waitFor` by name", 2)
}
