"""Orders of events that a real cluster can't be made to give on demand."""

import pytest

from podherd import Amended, Ended, Updated, v1
from podherd.airflow._ledger import (
    LAUNCH_LABEL,
    SEARCH_INTERVAL,
    CleanUp,
    Found,
    Freed,
    Ledger,
    Pod,
    Release,
    Report,
    Search,
    StopSidecars,
    Stray,
    Vanished,
)

POD = Pod("key", "batch", "pod", "mark")
SUCCEEDED = v1.TASK_STATE_SUCCEEDED
SIDECAR = v1.Container(name="istio-proxy", role=v1.CONTAINER_ROLE_SIDECAR, state=v1.CONTAINER_STATE_RUNNING)


def task(state, *containers, labels=(), **fields):
    labels = {"airflow-worker": "1", LAUNCH_LABEL: "mark", **dict(labels)}
    return v1.Task(uid="uid", state=state, containers=containers, labels=labels, **fields)


@pytest.fixture
def ledger():
    ledger = Ledger("1", ["InvalidImageName"], sidecar_timeout=5)
    ledger.track(POD, now=0)
    return ledger


def test_a_pod_is_searched_for_until_the_watch_itself_has_shown_it(ledger):
    running = task(v1.TASK_STATE_RUNNING)
    assert ledger.tick(SEARCH_INTERVAL) == [Search(POD)]
    ledger.hear(Found(running), SEARCH_INTERVAL)
    assert ledger.tick(2 * SEARCH_INTERVAL) == [Search(POD)]
    ledger.hear(Updated(running), 2 * SEARCH_INTERVAL)
    assert ledger.tick(3 * SEARCH_INTERVAL) == []
    assert ledger.hear(Vanished(POD), 3 * SEARCH_INTERVAL) == []


@pytest.mark.parametrize("label", ["airflow-worker", "airflow_executor_done", "airflow_pod_revoked"])
def test_an_ending_that_was_looked_up_is_not_reported_if_the_pod_is_no_longer_ours(ledger, label):
    assert ledger.hear(Ended(task(SUCCEEDED, labels={label: "True"})), 0) == [Release(POD)]


def test_a_pod_that_is_adopted_back_after_its_ending_gives_its_result_once(ledger):
    assert ledger.hear(Amended(task(SUCCEEDED)), 0) == [Report(POD, None)]
    assert ledger.hear(Amended(task(SUCCEEDED)), 0) == []


def test_a_resumed_task_does_not_get_the_result_of_its_held_first_pod(ledger):
    held = task(SUCCEEDED, SIDECAR)
    assert ledger.hear(Ended(held), 0) == [StopSidecars(held)]
    ledger.forget("key")
    assert ledger.tick(4) == []
    assert ledger.tick(5) == [CleanUp(held)]
    assert ledger.hear(Freed("uid"), 6) == []


def test_a_failed_stray_only_loses_its_sidecar(ledger):
    ledger.forget("key")
    stray = task(v1.TASK_STATE_FAILED, SIDECAR)
    assert ledger.hear(Stray(stray), 0) == [StopSidecars(stray)]
    assert ledger.hear(Freed("uid"), 1) + ledger.tick(10) == []


@pytest.mark.parametrize(
    ("role", "is_fatal"),
    [(v1.CONTAINER_ROLE_INIT, True), (v1.CONTAINER_ROLE_NATIVE_SIDECAR, True), (v1.CONTAINER_ROLE_SIDECAR, False)],
)
def test_fatal_reasons_count_in_init_containers_and_not_in_sidecars(ledger, role, is_fatal):
    stuck = v1.Container(name="other", role=role, state=v1.CONTAINER_STATE_WAITING, reason="InvalidImageName")
    actions = ledger.hear(Updated(task(v1.TASK_STATE_STARTING, stuck, pod_phase="Pending")), 0)
    details = [(action.failure["container_type"], action.failure["pod_reason"]) for action in actions]
    assert details == [("init", "InvalidImageName")] * is_fatal
