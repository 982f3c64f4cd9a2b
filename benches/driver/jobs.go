package main

import (
	"fmt"
	"log"
	"slices"
	"strconv"
	"strings"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
)

const (
	cronJobPrefix  = "export-"
	runsPerCronJob = 10
	// podsPerJobUpdate stands for the Job controller, which writes a Job's status at most once a second.
	podsPerJobUpdate = 100
)

func cronJobName(number int) string { return fmt.Sprint(cronJobPrefix, number) }

func jobName(number int) string { return fmt.Sprint(cronJobName(number/runsPerCronJob), "-", number) }

func newMeta(name string, created time.Time) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: namespace, Name: name, UID: uid(name), CreationTimestamp: metav1.NewTime(created)}
}

func controlledBy(kind, name string) []metav1.OwnerReference {
	return []metav1.OwnerReference{{APIVersion: "batch/v1", Kind: kind, Name: name, UID: uid(name), Controller: new(true)}}
}

// seedCronJobs writes that many complete Jobs, whose pods are gone, and their daily CronJobs.
func (c *cluster) seedCronJobs(jobs int) {
	var puts []operation
	add := func(kind, name string, encoded []byte) {
		key := "/registry/" + strings.ToLower(kind) + "s/" + namespace + "/" + name
		puts = append(puts, put(key, envelope(runtime.TypeMeta{APIVersion: "batch/v1", Kind: kind}, encoded)))
	}
	spec := batchv1.JobSpec{Template: corev1.PodTemplateSpec{Spec: c.trace.stored(0, created).Spec}}
	today := time.Now().Truncate(24 * time.Hour)
	for number := range jobs {
		owner, daysAgo := cronJobName(number/runsPerCronJob), number%runsPerCronJob
		began := metav1.NewTime(today.AddDate(0, 0, -daysAgo))
		job := batchv1.Job{ObjectMeta: newMeta(jobName(number), began.Time), Spec: spec, Status: batchv1.JobStatus{
			StartTime: &began, CompletionTime: &began, Succeeded: 1,
			Conditions: []batchv1.JobCondition{{Type: batchv1.JobComplete, Status: corev1.ConditionTrue, LastTransitionTime: began}},
		}}
		job.OwnerReferences = controlledBy("CronJob", owner)
		add("Job", job.Name, must(job.Marshal()))
		if daysAgo == 0 {
			cronJob := batchv1.CronJob{
				ObjectMeta: newMeta(owner, today.AddDate(0, 0, -runsPerCronJob)),
				Spec:       batchv1.CronJobSpec{Schedule: "@daily", TimeZone: new("Etc/UTC"), JobTemplate: batchv1.JobTemplateSpec{Spec: spec}},
				Status:     batchv1.CronJobStatus{LastScheduleTime: &began, LastSuccessfulTime: &began},
			}
			add("CronJob", owner, must(cronJob.Marshal()))
		}
	}
	for batch := range slices.Chunk(puts, 50) {
		transact(batch...)
	}
	// A batch shares one revision, so a watch that resumed within it would miss the rest. podherd has to list them all.
	for resource, last := range map[string]string{"jobs": jobName(jobs - 1), "cronjobs": cronJobName((jobs - 1) / runsPerCronJob)} {
		poll("the API server's cache", 100*time.Millisecond, func() bool {
			cached := c.Get().AbsPath("/apis/batch/v1/namespaces", namespace, resource, last).Param("resourceVersion", "0")
			return cached.Do(ctx).Error() == nil
		})
	}
}

// indexed replays an indexed Job in which every second index fails, and compares the cost of its last tenth with that
// of its second. The first tenth also pays for podherd's warming up.
func indexed(c *cluster) {
	tenth := scaled(3000)
	c.addNodes()
	job := &indexedJob{trace: c.trace, completions: 10 * tenth, began: time.Now()}
	jobs := replay("batch/v1", "Job", 1, func(int) item { return job.after(0, firstVersion) })
	pods := c.replayRunningPods(0)
	through, stopReplayer := c.startReplayer(jobs, pods)
	defer stopReplayer()
	s := startPodherd(through.kubeconfig)
	defer s.stop()

	churn := s.startChurn(func(index int) {
		for _, at := range []stage{created, running, stopped} {
			pods.send(job.pod(index, at))
		}
		if index%podsPerJobUpdate == 0 {
			jobs.send(change{watch.Modified, job.after(index, nextVersion())})
		}
	}, func(t task) bool { return t.job == indexedJobName })
	cpuPerPod := func(tenths int) float64 {
		churn.runUpTo((tenths - 1) * tenth)
		before := s.settledCPU()
		churn.runUpTo(tenths * tenth)
		used := (s.settledCPU() - before) / float64(tenth)
		log.Printf("up to pod %5d: %.0f µs a pod", tenths*tenth, used)
		return used
	}
	early, late := cpuPerPod(2), cpuPerPod(10)
	measure := fmt.Sprintf("CPU a pod by the %sth of an indexed Job in which every second fails", grouped(10*tenth))
	report(measure, "%.0f µs", late, early, fmt.Sprintf("by the %sth", grouped(2*tenth)), 1.2)
}

const indexedJobName = "backfill"

type indexedJob struct {
	trace       trace
	completions int
	began       time.Time
}

// after is the Job once that many of its indexes have ended.
func (j *indexedJob) after(ended, version int) item {
	var failed, succeeded []string
	for index := range ended {
		if index%2 == 0 {
			failed = append(failed, strconv.Itoa(index))
		} else {
			succeeded = append(succeeded, strconv.Itoa(index))
		}
	}
	job := batchv1.Job{
		ObjectMeta: newMeta(indexedJobName, j.began),
		Spec: batchv1.JobSpec{
			CompletionMode: new(batchv1.IndexedCompletion), Completions: new(int32(j.completions)), Parallelism: new(int32(livesInFlight)),
			BackoffLimit: new(int32(1<<31 - 1)), BackoffLimitPerIndex: new(int32(0)),
			Template: corev1.PodTemplateSpec{Spec: j.trace.stored(0, created).Spec},
		},
		Status: batchv1.JobStatus{
			StartTime: new(metav1.NewTime(j.began)), Active: livesInFlight, Succeeded: int32(len(succeeded)), Failed: int32(len(failed)),
			CompletedIndexes: strings.Join(succeeded, ","), FailedIndexes: new(strings.Join(failed, ",")),
		},
	}
	job.ResourceVersion = strconv.Itoa(version)
	return item{encoded: must(job.Marshal())}
}

// pod has the number 5 × index. Every tenth number fails, and so every second index.
func (j *indexedJob) pod(index int, at stage) change {
	next := j.trace.change(5*index, at)
	pod := decodePod(next.encoded)
	pod.DeletionTimestamp, pod.DeletionGracePeriodSeconds = nil, nil
	pod.OwnerReferences = controlledBy("Job", indexedJobName)
	pod.Annotations = map[string]string{
		batchv1.JobCompletionIndexAnnotation:      strconv.Itoa(index),
		batchv1.JobIndexFailureCountAnnotation:    "0",
		"kubectl.kubernetes.io/default-container": "base",
	}
	pod.Labels = map[string]string{
		batchv1.JobNameLabel:                 indexedJobName,
		batchv1.ControllerUidLabel:           string(uid(indexedJobName)),
		batchv1.JobCompletionIndexAnnotation: strconv.Itoa(index),
	}
	next.encoded = must(pod.Marshal())
	return next
}
