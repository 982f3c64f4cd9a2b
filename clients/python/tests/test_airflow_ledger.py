"""Orders of events and lengths of time that a real cluster can't be made to give on demand."""

from types import SimpleNamespace

import pytest

from podherd import Amended, Ended, Removed, Updated, v1
from podherd.airflow._ledger import FIRST_BACKOFF, Ledger, Release, Report, StopSidecars
from podherd.airflow._sidecars import Attempt, Obstacle

SUCCEEDED, RUNNING, KILLED = v1.TASK_STATE_SUCCEEDED, v1.TASK_STATE_RUNNING, v1.TASK_STATE_KILLED
SETTINGS = SimpleNamespace(sidecar_timeout=10, flush_timeout=300)


def container(name, role=v1.CONTAINER_ROLE_SIDECAR, state=v1.CONTAINER_STATE_RUNNING, **fields):
    return v1.Container(name=name, role=role, state=state, **fields)


PROXY, HELPER = container("proxy"), container("upload", v1.CONTAINER_ROLE_HELPER)


def task(state, *containers, worker="1", uid="uid", **fields):
    names = {"labels": {"airflow-worker": worker}, "attributes": {"dag_id": "sales"}, "key": "sales/load"}
    return v1.Task(uid=uid, state=state, containers=containers, **names, **fields)


def stop(task, is_flush_over=False):
    return StopSidecars(task, SETTINGS, is_flush_over)


@pytest.fixture
def ledger():
    return Ledger("1", lambda _: SETTINGS)


def hold(ledger, held, attempt):
    assert ledger.hear(Ended(held), 0) + ledger.tick(0) == [stop(held)]
    ledger.attempted("uid", attempt, 0)
    return held


@pytest.mark.parametrize(
    ("ended", "is_reported"),
    [
        (task(KILLED), True),
        (task(KILLED, fault=v1.FAULT_NONE), False),
        (task(KILLED, worker="0"), False),
        (task(v1.TASK_STATE_LOST), False),
        (task(SUCCEEDED), False),
    ],
)
def test_only_a_sure_failure_of_our_own_pod_is_reported_and_only_once(ledger, ended, is_reported):
    ledger.hear(Updated(task(RUNNING)), 0)
    assert ledger.hear(Ended(ended), 0) + ledger.hear(Amended(ended), 0) == [Report(ended)] * is_reported


def test_a_pod_that_had_ended_before_the_watch_or_was_revoked_is_not_reported(ledger):
    assert ledger.hear(Ended(task(KILLED)), 0) == []
    ledger.hear(Updated(task(RUNNING)), 0)
    assert ledger.hear(Removed(task(RUNNING)), 0) + ledger.hear(Ended(task(KILLED)), 0) == []


def test_the_wait_for_sidecars_starts_when_the_helpers_have_ended(ledger):
    assert ledger.hear(Ended(task(SUCCEEDED, HELPER, PROXY)), 0) + ledger.tick(1000) == []
    held = task(SUCCEEDED, PROXY)
    assert ledger.hear(Amended(held), 1000) + ledger.tick(1000) == [stop(held)]
    ledger.attempted("uid", Attempt(planned=["proxy"]), 1001)
    assert ledger.tick(1009) == []
    assert ledger.tick(1010) + ledger.tick(2000) == [Report(held)]


def test_a_sidecar_with_data_gives_up_the_slot_first_and_is_stopped_only_after_its_time(ledger):
    held = hold(ledger, task(SUCCEEDED, PROXY), Attempt(Obstacle.UNFLUSHED_DATA, ["proxy"]))
    assert ledger.tick(10) + ledger.tick(299) == [Release(held)]
    assert ledger.tick(300) == [stop(held, is_flush_over=True)]


def test_a_proxy_is_stopped_once_an_unknown_container_has_ended(ledger):
    hold(ledger, task(SUCCEEDED, PROXY, container("unknown")), Attempt(Obstacle.UNKNOWN_CONTAINER))
    assert ledger.tick(1) == []
    assert ledger.hear(Amended(held := task(SUCCEEDED, PROXY)), 2) + ledger.tick(2) == [stop(held)]


def test_a_pod_is_not_deleted_under_a_sidecar_that_ends_by_itself(ledger):
    held = hold(ledger, task(SUCCEEDED, PROXY, container("gcsfuse")), Attempt(planned=["proxy"]))
    assert ledger.tick(10) + ledger.tick(200) == [Release(held)]


def test_another_schedulers_pod_only_loses_its_sidecars_with_ever_rarer_attempts(ledger):
    held = hold(ledger, task(SUCCEEDED, PROXY, worker="0"), failure := Attempt(Obstacle.FAILURE, ["proxy"]))
    assert ledger.tick(FIRST_BACKOFF) == [stop(held)]
    ledger.attempted("uid", failure, FIRST_BACKOFF)
    assert (ledger.tick(2 * FIRST_BACKOFF), ledger.tick(3 * FIRST_BACKOFF)) == ([], [stop(held)])


def test_a_task_that_opted_out_keeps_its_sidecars():
    ledger = Ledger("1", lambda _: None)
    assert ledger.hear(Ended(task(SUCCEEDED, PROXY)), 0) + ledger.tick(1000) == []


@pytest.mark.parametrize(("worker", "created", "expected"), [("1", 6, True), ("0", 6, False), ("1", 4, False)])
def test_only_a_newer_pod_of_ours_is_a_successor(ledger, worker, created, expected):
    ledger.hear(Updated(task(RUNNING, uid="other", worker=worker, history=[{"time": {"seconds": created}}])), 0)
    assert ledger.has_successor(task(SUCCEEDED, history=[{"time": {"seconds": 5}}])) is expected
