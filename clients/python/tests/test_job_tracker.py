"""What is particular to the watch on Jobs, with no server."""

import pytest

from podherd import JobAmended, JobEnded, JobRemoved, JobUpdated, Synced, v1
from podherd._job_tracker import JobTracker

RUNNING, SUCCEEDED, FAILED = v1.TASK_STATE_RUNNING, v1.TASK_STATE_SUCCEEDED, v1.TASK_STATE_FAILED


def job(uid, state=RUNNING, **fields):
    return v1.Job(uid=uid, namespace="batch", name=f"job-{uid}", state=state, **fields)


def tracker(*unfinished, remember=10, **request):
    return JobTracker(v1.WatchJobStatesRequest(**request), unfinished, remember)


def send(watch, **event):
    return watch.received(v1.WatchJobStatesResponse(**event)) + watch.caught_up()


def resnapshot(watch, *jobs):
    send(watch, reset={})
    return [event for each in jobs for event in send(watch, job=each)] + send(watch, synced={})


def test_a_job_never_goes_back_and_ends_once():
    watch, ended = tracker(), job("a", SUCCEEDED)
    assert send(watch, job=job("a")) == [JobUpdated(job("a"))]
    assert resnapshot(watch, job("a", v1.TASK_STATE_PENDING)) == [Synced()]
    assert send(watch, job=ended) == [JobEnded(ended)]
    assert resnapshot(watch, job("a"), job("a", FAILED)) == [Synced()]
    assert resnapshot(watch, ended) == [JobAmended(ended), Synced()]


def test_only_the_endings_of_deleted_jobs_are_forgotten():
    watch = tracker(remember=1)
    ended = [job("kept", FAILED), job("newer", FAILED, job_deleted=True), job("older", FAILED, job_deleted=True)]
    resnapshot(watch, *reversed(ended))
    assert [type(event) for event in resnapshot(watch, *ended)] == [JobAmended, JobAmended, JobEnded, Synced]


def test_a_job_that_the_snapshot_lacks_is_looked_up_by_uid_and_name():
    watch = tracker(job("a", stuck=True), job("b"), cluster="east", label_selector="owner=me")
    assert send(watch, synced={}) == []
    absent = watch.next_lookup()
    assert watch.lookup(absent) == v1.GetJobRequest(cluster="east", uid="a", namespace="batch", name="job-a")
    [ended] = watch.lost(absent)
    assert (ended.job.state, ended.job.job_deleted, ended.job.stuck) == (v1.TASK_STATE_LOST, True, False)
    assert absent.state == RUNNING
    assert watch.selector_check(watch.next_lookup()) == v1.ListJobsRequest(
        cluster="east", label_selector="owner=me", namespaces=["batch"], names=["job-b"]
    )
    assert watch.found(job("b"), is_selected=False) + watch.caught_up() == [JobRemoved(job("b")), Synced()]


def test_an_unfinished_job_needs_its_names():
    with pytest.raises(ValueError, match="uid, namespace and name"):
        tracker(v1.Job(uid="a"))


def test_a_batch_counts_as_its_jobs_one_by_one():
    watch, jobs = tracker(), [job("a"), job("b", FAILED), job("a", SUCCEEDED)]
    events = send(watch, batch={"jobs": jobs}, resume_token="after the last")
    assert events == [JobUpdated(jobs[0]), JobEnded(jobs[1]), JobEnded(jobs[2])]
    assert watch.connecting() == v1.WatchJobStatesRequest(resume_token="after the last", allow_batches=True)
