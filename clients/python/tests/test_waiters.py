"""The decisions of `wait_for` and `wait_for_job`, with no server."""

import pytest

import podherd
from podherd import Ended, JobEnded, JobUpdated, Updated, _job_waiter, v1
from podherd._job_waiter import JobWaiter
from podherd._waiter import Waiter

ABSENT = podherd.NotFound("no such Job", "JOB_NOT_FOUND")


def job_waiter(timeout=None, **name):
    return JobWaiter(v1.GetJobRequest(**name), timeout)


@pytest.mark.parametrize(("job_name", "count"), [("nightly", 1), ("", 0)])
def test_a_wait_for_a_jobs_pod_warns_once_and_before_the_ending(job_name, count, caplog):
    waiter = Waiter("key", "batch", "", "")
    waiter.verdict(Updated(v1.Task(uid="a", job_name=job_name)))
    assert len(caplog.records) == count
    waiter.verdict(Ended(v1.Task(uid="b", job_name=job_name)))
    assert len(caplog.records) == count


def test_a_wait_for_a_job_needs_a_name_or_a_uid():
    with pytest.raises(ValueError, match="a name or a uid"):
        job_waiter(namespace="batch")


def test_only_the_ending_of_the_job_that_was_found_counts():
    waiter, found, namesake = job_waiter(name="job"), v1.Job(uid="new"), v1.Job(uid="old")
    assert waiter.verdict(found, JobEnded(namesake)) is None
    assert waiter.verdict(found, JobUpdated(found)) is None
    assert waiter.verdict(found, JobEnded(found)) is found


def test_an_absence_is_final_at_once_only_where_the_api_server_was_asked(monkeypatch):
    with pytest.raises(podherd.NotFound):
        job_waiter(namespace="batch", name="job").delay_after(ABSENT)
    waiter = job_waiter(uid="uid")
    assert waiter.delay_after(ABSENT) > 0
    monkeypatch.setattr(_job_waiter, "ARRIVAL_GRACE", 0)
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
