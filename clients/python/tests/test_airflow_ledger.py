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
HELPER = v1.Container(name="upload", role=v1.CONTAINER_ROLE_HELPER, state=v1.CONTAINER_STATE_RUNNING)
OURS = {"airflow-worker": "1", LAUNCH_LABEL: "mark"}
THEIRS = OURS | {"airflow-worker": "0"}


def task(state, *containers, labels=(), **fields):
    labels = OURS | dict(labels)
    return v1.Task(uid="uid", state=state, containers=containers, labels=labels, **fields)


@pytest.fixture
def ledger():
    ledger = Ledger("1", ["InvalidImageName"], sidecar_timeout=5)
    ledger.track(POD, now=0)
    return ledger


def test_a_pod_is_searched_for_until_the_watch_itself_has_shown_it(ledger):
    running = task(v1.TASK_STATE_RUNNING)
    assert ledger.tick(SEARCH_INTERVAL) == [Search(POD)]
    ledger.hear(Found(running, running.labels), SEARCH_INTERVAL)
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


@pytest.mark.parametrize("live_labels", [OURS, None])
def test_labels_that_podherd_cached_before_an_adoption_do_not_release_the_pod(ledger, live_labels):
    assert ledger.hear(Found(task(v1.TASK_STATE_RUNNING, labels=THEIRS), live_labels), 0) == []
    assert ledger.tick(SEARCH_INTERVAL) == [Search(POD)]
    [report] = ledger.hear(Found(task(v1.TASK_STATE_FAILED, labels=THEIRS, exit_code=2), live_labels), 31)
    assert (report.pod, report.failure["exit_code"]) == (POD, 2)


def test_the_api_servers_labels_release_a_pod(ledger):
    assert ledger.hear(Found(task(v1.TASK_STATE_RUNNING), THEIRS), 0) == [Release(POD)]


def test_the_wait_for_sidecars_starts_when_the_helpers_have_ended(ledger):
    assert ledger.hear(Ended(task(SUCCEEDED, HELPER, SIDECAR)), 0) == []
    assert ledger.tick(20) == []
    held = task(SUCCEEDED, v1.Container(role=HELPER.role, state=v1.CONTAINER_STATE_TERMINATED), SIDECAR)
    assert ledger.hear(Amended(held), 20) == [StopSidecars(held)]
    assert ledger.tick(24) == []
    assert ledger.tick(25) == [Report(POD, None)]


def test_a_pod_that_vanishes_while_its_helper_works_keeps_its_verdict(ledger):
    assert ledger.hear(Ended(task(SUCCEEDED, HELPER)), 0) == []
    assert ledger.tick(SEARCH_INTERVAL) == [Search(POD)]
    assert ledger.hear(Vanished(POD), SEARCH_INTERVAL) == [Report(POD, None)]


@pytest.mark.parametrize(("fault", "has_failed"), [(v1.FAULT_NONE, False), (v1.FAULT_UNKNOWN, True)])
def test_a_killed_pod_is_a_failure_unless_it_was_no_longer_needed(ledger, fault, has_failed):
    [report] = ledger.hear(Ended(task(v1.TASK_STATE_KILLED, fault=fault)), 0)
    assert (report.pod, bool(report.failure)) == (POD, has_failed)


def test_a_helper_that_cannot_start_holds_nothing(ledger):
    stuck = v1.Container(role=HELPER.role, state=v1.CONTAINER_STATE_WAITING, reason="InvalidImageName")
    assert ledger.hear(Ended(task(SUCCEEDED, stuck)), 0) == [Report(POD, None)]


@pytest.mark.parametrize("state", [SUCCEEDED, v1.TASK_STATE_FAILED])
def test_a_stray_is_left_alone_while_its_helper_works(ledger, state):
    ledger.forget("key")
    assert ledger.hear(Stray(task(state, HELPER, SIDECAR)), 0) + ledger.tick(100) == []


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
