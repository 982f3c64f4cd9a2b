"""The decisions of `wait_for` and `wait_for_job`, with no server."""

import pytest

import podherd
from podherd import Ended, JobEnded, JobUpdated, Synced, Updated, _waiter, v1
from podherd._waiter import JobWaiter, task_waiter

ABSENT = podherd.NotFound("no such Job", "JOB_NOT_FOUND")
RUNNING, SUCCEEDED, FAILED = v1.TASK_STATE_RUNNING, v1.TASK_STATE_SUCCEEDED, v1.TASK_STATE_FAILED


def task(uid, state, created=0):
    history = [v1.Transition(time={"seconds": created})]
    return v1.Task(uid=uid, namespace="batch", pod_name="pod", key="key", state=state, history=history)


def waiter_that_found(found, **name):
    waiter = task_waiter(v1.GetTaskRequest(namespace="batch", **name), None)
    assert waiter.found(v1.GetTaskResponse(task=found)) is None
    return waiter


def job_waiter(timeout=None, **name):
    return JobWaiter(v1.GetJobRequest(**name), timeout)


@pytest.mark.parametrize(("job_name", "count"), [("nightly", 1), ("", 0)])
def test_a_wait_for_a_jobs_pod_warns_once_and_before_the_ending(job_name, count, caplog):
    waiter = task_waiter(v1.GetTaskRequest(namespace="batch", key="key"), None)
    waiter.verdict(Updated(v1.Task(uid="a", job_name=job_name)))
    assert len(caplog.records) == count
    waiter.verdict(Ended(v1.Task(uid="b", job_name=job_name)))
    assert len(caplog.records) == count


def test_a_wait_for_a_job_needs_a_name_or_a_uid():
    with pytest.raises(ValueError, match="a name or a uid"):
        job_waiter(namespace="batch")


def test_only_the_ending_of_the_job_that_was_found_counts():
    waiter, ended = job_waiter(name="job"), v1.Job(uid="new", state=SUCCEEDED)
    assert waiter.found(v1.GetJobResponse(job=v1.Job(uid="new"))) is None
    assert waiter.verdict(JobEnded(v1.Job(uid="old", state=FAILED))) is None
    assert waiter.verdict(JobUpdated(v1.Job(uid="new"))) is None
    assert waiter.verdict(JobEnded(ended)) is ended


@pytest.mark.parametrize("name", [{"key": "key"}, {"pod_name": "pod"}])
@pytest.mark.parametrize("created", [0, 1])
def test_an_ended_namesake_in_the_snapshot_is_passed_over(name, created):
    waiter = waiter_that_found(task("new", RUNNING, created), **name)
    assert waiter.verdict(Ended(task("old", SUCCEEDED))) is None
    assert waiter.verdict(Synced()) is None
    assert waiter.verdict(Ended(task("new", FAILED, created))).uid == "new"


def test_a_key_that_only_the_history_has_ends_with_the_snapshot():
    waiter = waiter_that_found(task("forgotten", SUCCEEDED), key="key")
    assert not waiter.start_watch().connecting().expected_keys
    assert waiter.verdict(Synced()).uid == "forgotten"


def test_a_keys_next_pod_of_the_same_second_is_the_newer():
    waiter = waiter_that_found(task("first", RUNNING), key="key")
    for event in (Synced(), Updated(task("second", RUNNING)), Ended(task("second", SUCCEEDED))):
        assert waiter.verdict(event) is None
    assert waiter.verdict(Ended(task("first", FAILED))).uid == "second"


@pytest.mark.parametrize("name", [{}, {"namespace": "batch"}, {"key": "key"}, {"pod_name": "pod"}])
def test_a_wait_for_a_task_needs_to_know_which(name):
    with pytest.raises(ValueError, match="a uid, or a namespace"):
        task_waiter(v1.GetTaskRequest(**name), None)


@pytest.mark.parametrize(
    ("heartbeat", "ending"),
    [
        ({"live": True}, "it was last RUNNING"),
        ({"stale_since": {"seconds": 60}}, "API server is down, since 1970-01-01T00:01:00Z"),
        ({"store_down_since": {"seconds": 60}}, "database is down, since 1970-01-01T00:01:00Z"),
    ],
)
def test_a_timeout_names_the_outage_as_it_is_by_then(heartbeat, ending):
    waiter = waiter_that_found(task("new", RUNNING), key="key")
    tracker = waiter.start_watch()
    tracker.disconnected(podherd.Unavailable("connection refused"), 0)
    assert waiter.timed_out().message.endswith("connection refused")
    tracker.received(v1.WatchTaskStatesResponse(heartbeat=heartbeat))
    assert waiter.timed_out().message.endswith(ending)


def test_an_absence_is_final_at_once_only_where_the_api_server_was_asked(monkeypatch):
    with pytest.raises(podherd.NotFound):
        job_waiter(namespace="batch", name="job").delay_after(ABSENT)
    waiter = job_waiter(uid="uid")
    assert waiter.delay_after(ABSENT) > 0
    monkeypatch.setattr(_waiter, "ARRIVAL_GRACE", 0)
    with pytest.raises(podherd.NotFound):
        waiter.delay_after(ABSENT)


def test_an_outage_is_waited_out_until_the_timeout_and_a_refusal_is_not():
    down = podherd.Unavailable("down")
    assert job_waiter(name="job").delay_after(down) > 0
    with pytest.raises(podherd.DeadlineExceeded) as raised:
        job_waiter(name="job", timeout=0).delay_after(down)
    assert raised.value.__cause__ is down
    with pytest.raises(podherd.PermissionDenied):
        job_waiter(name="job").delay_after(podherd.PermissionDenied("no"))
