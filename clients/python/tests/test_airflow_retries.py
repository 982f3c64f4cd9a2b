"""The executor's infrastructure retries, and the cause that it records. The tests play the kubelet and the worker."""

import json
import os
import subprocess
import sys
from datetime import datetime, timedelta, timezone
from pathlib import Path
from unittest.mock import Mock

import pytest
from airflow.configuration import conf
from airflow.models.dagrun import DagRun
from airflow.models.log import Log
from airflow.utils.session import create_session
from kubernetes.client import V1Container, V1EnvVar, V1Pod, V1PodSpec

from podherd import v1
from podherd.airflow import _task_log
from podherd.airflow._retries import Decision, Instance, decide, may_retry
from support.airflow import (
    AIRFLOW_V_3_0_PLUS,
    HAS_ROW_PER_TRY,
    begin_next_try,
    earlier_tries,
    key_of,
    new_task,
    record_retry,
    update,
)
from support.waiting import eventually

NOON = datetime(2026, 1, 1, 12, tzinfo=timezone.utc)
BEFORE, AFTER = NOON - timedelta(seconds=5), NOON + timedelta(seconds=5)
PREEMPTED = ("failed", "Pod failed because of Preempted")


def events(ti):
    with create_session() as session:
        return [(row.event, row.extra) for row in session.query(Log).filter_by(run_id=ti.run_id, owner="podherd")]


def added_log(ti):
    files = Path(conf.get("logging", "base_log_folder")).rglob(f"attempt={ti.try_number}.log.podherd.log")
    return "".join(file.read_text() for file in files if ti.run_id in str(file))


def may_retry_flag(space, pod):
    return any(each["name"] == "PODHERD_MAY_RETRY" for each in space.pod(pod)["spec"]["containers"][0]["env"])


def retried(scheduler, ti):
    """Returns the task instance as Airflow would schedule it next."""
    scheduler.until("the retry", lambda: update(ti).state is None)
    assert (scheduler.results(ti), key_of(ti) in scheduler.executor.running) == ([], False)
    return begin_next_try(ti)


@pytest.mark.parametrize(
    ("instance", "verdict", "expected"),
    [
        (Instance("running", 1, 0, None, 0), {}, Decision.RETRY),
        (Instance("running", 1, 0, None, 1), {}, Decision.FAIL),
        (Instance("running", 1, 0, None, 0), {"retryable": False}, Decision.FAIL),
        (Instance("success", 1, 0, AFTER, 0), {}, Decision.IGNORE),
        (Instance("deferred", 1, 0, None, 0), {}, Decision.IGNORE),
        (Instance("restarting", 1, 0, None, 0), {}, Decision.IGNORE),
        (Instance("failed", 1, 0, AFTER, 0), {}, Decision.RETRY),
        (Instance("failed", 1, 0, BEFORE, 0), {}, Decision.FAIL),
        (Instance("failed", 1, 0, AFTER, 0), {"stop_confirmed": False}, Decision.FAIL),
        (Instance("up_for_retry", 1, 1, BEFORE, 0), {}, Decision.FAIL),
        (Instance("up_for_retry", 1, 1, AFTER, 0), {"retryable": False}, Decision.FAIL),
        (Instance("up_for_retry", 1, 0, AFTER, 0), {"retryable": False}, Decision.TAKE_RETRY_BACK),
        (Instance("queued", 2, 1, AFTER, 0), {}, Decision.REFUND),
        (Instance("success", 2, 1, AFTER, 0), {}, Decision.IGNORE),
    ],
)
def test_what_a_failed_pod_means_for_its_task(instance, verdict, expected):
    task = v1.Task(**{"retryable": True, "stop_confirmed": True} | verdict)
    task.history.add(state=v1.TASK_STATE_TERMINATING).time.FromDatetime(NOON)
    assert decide(instance, 1, task, allowed=1) is expected


def test_a_try_that_was_never_settled_is_the_last():
    assert [may_retry(Instance("queued", number, 0, None, 0), allowed=5) for number in (1, 2)] == [True, False]


def test_by_default_there_is_no_retry_but_the_cause_is_recorded(airflow, space):
    scheduler = airflow.start_scheduler()
    ti, pod = scheduler.run()
    assert not may_retry_flag(space, pod)
    space.preempt(pod)
    assert scheduler.result(ti) == PREEMPTED
    [(event, extra)] = events(ti)
    assert (event, update(ti).max_tries) == ("pod failed", 0)
    assert f"{pod} ended KILLED, Preempted" in extra
    eventually("the cause in the task's log", lambda: extra in added_log(ti))


def test_retries_are_counted_across_schedulers_until_the_task_is_cleared(airflow, space):
    airflow.configure("podherd", infrastructure_retries=2)
    ti = None
    for number in (1, 2):
        scheduler = airflow.start_scheduler()
        ti, pod = scheduler.run(ti=ti)
        assert may_retry_flag(space, pod) is not HAS_ROW_PER_TRY
        space.preempt(pod)
        ti = retried(scheduler, ti)
        assert (ti.max_tries, json.loads(events(ti)[-1][1])["retry"]) == (number, number)
    assert earlier_tries(ti) == 2

    ti, pod = scheduler.run(ti=ti)
    assert not may_retry_flag(space, pod)
    space.preempt(pod)
    assert scheduler.result(ti) == PREEMPTED

    ti, pod = scheduler.run(ti=begin_next_try(ti, max_tries=3))
    space.preempt(pod)
    assert retried(scheduler, ti).max_tries == 4


def test_neither_a_success_nor_a_tasks_own_failure_is_run_again(airflow, space):
    airflow.configure("podherd", infrastructure_retries=1)
    scheduler = airflow.start_scheduler()
    (succeeds, succeeds_pod), (fails, fails_pod) = scheduler.run(), scheduler.run()
    update(succeeds, state="success")
    space.preempt(succeeds_pod)
    space.finish(fails_pod, 1)
    scheduler.result(succeeds), scheduler.result(fails)
    assert [(update(ti).state, update(ti).max_tries) for ti in (succeeds, fails)] == [("success", 0), ("running", 0)]
    assert events(succeeds) == []


def test_a_retry_that_airflow_has_already_queued_is_refunded(airflow, space):
    airflow.configure("podherd", infrastructure_retries=1)
    scheduler = airflow.start_scheduler()
    ti, pod = scheduler.run()
    begin_next_try(ti, state="queued", max_tries=1)
    space.preempt(pod)
    scheduler.until("the refund", lambda: update(ti).max_tries == 2)
    assert (update(ti).state, scheduler.results(ti), len(space.pods()) <= 1) == ("queued", [], True)
    eventually("the cause in the first try's log", lambda: "Preempted" in added_log(ti))


def test_a_task_sets_its_own_retries_or_opts_out(airflow, space):
    airflow.configure("podherd", infrastructure_retries=1)
    scheduler = airflow.start_scheduler()
    own_variable = V1Pod(spec=V1PodSpec(containers=[V1Container(name="base", env=[V1EnvVar(name="OWN", value="1")])]))
    configs = [{"infrastructure_retries": 0}, {"mode": "off"}, {"infrastructure_retries": 2}]
    tasks = [
        new_task(try_number=1, executor_config={"podherd": each, "pod_override": own_variable}) for each in configs
    ]
    (none, off, two), pods = zip(*(scheduler.run(ti=ti) for ti in tasks), strict=True)
    assert [may_retry_flag(space, pod) for pod in pods] == [False, False, not HAS_ROW_PER_TRY]
    assert {"name": "OWN", "value": "1"} in space.pod(pods[2])["spec"]["containers"][0]["env"]
    for pod in pods:
        space.preempt(pod, 143)
    assert (scheduler.result(none), scheduler.result(off)[0], events(off)) == (PREEMPTED, "failed", [])
    assert json.loads(events(retried(scheduler, two))[-1][1])["of"] == 2


def test_observing_changes_no_result_and_records_the_retry(airflow, space):
    airflow.configure("podherd", infrastructure_retries=1, mode="observe")
    scheduler = airflow.start_scheduler()
    ti, pod = scheduler.run()
    assert not may_retry_flag(space, pod)
    space.preempt(pod, 143)
    assert scheduler.result(ti) == ("failed", "Pod failed because of None")
    [(event, extra)] = scheduler.until("the record", lambda: events(ti))
    assert (event, update(ti).max_tries) == ("podherd observed", 0)
    assert extra.startswith("podherd would have run the task again. Pod")


def test_a_retry_that_the_worker_recorded_on_sigterm_is_granted(airflow, space):
    airflow.configure("podherd", infrastructure_retries=1)
    scheduler = airflow.start_scheduler()
    ti, pod = scheduler.run()
    space.preempt(pod)
    record_retry(ti)
    next_try = retried(scheduler, ti)
    assert (next_try.try_number, next_try.max_tries) == (2, 1)


@pytest.mark.skipif(HAS_ROW_PER_TRY, reason="from Airflow 3.4, the plug-in is not used")
@pytest.mark.parametrize("is_down", [False, True])
def test_a_retry_that_the_worker_recorded_with_no_claim_is_taken_back(airflow, server, space, is_down):
    if is_down and not AIRFLOW_V_3_0_PLUS:
        pytest.skip("in Airflow 2 it takes a verdict to tell this from a task that was cleared")
    airflow.configure("podherd", infrastructure_retries=1)
    scheduler = airflow.start_scheduler()
    ti, pod = scheduler.run()
    if is_down:
        server.kill()
    space.delete(pod, grace=30)
    space.finish(pod)
    record_retry(ti)
    assert scheduler.result(ti)[0] == "failed"
    assert (update(ti).state, update(ti).try_number, update(ti).max_tries) == ("running", 1, 0)


def test_a_worker_that_wrote_failed_on_sigterm_has_its_run_reopened(airflow, space):
    airflow.configure("podherd", infrastructure_retries=1)
    scheduler = airflow.start_scheduler()
    ti, pod = scheduler.run()
    space.preempt(pod)
    update(ti, state="failed", end_date=datetime.now(timezone.utc))
    update(ti, "report", state="upstream_failed")
    with create_session() as session:
        session.query(DagRun).filter_by(run_id=ti.run_id).update({"state": "failed"})
    retried(scheduler, ti)
    with create_session() as session:
        assert session.query(DagRun).filter_by(run_id=ti.run_id).one().state == "queued"
    assert update(ti, "report").state is None


@pytest.mark.skipif(not AIRFLOW_V_3_0_PLUS, reason="Airflow 2 gets the line in its local logs only")
def test_the_cause_is_uploaded_to_remote_logs(airflow, monkeypatch):
    airflow.configure("logging", remote_logging=True)
    monkeypatch.setattr("airflow.sdk.log.load_remote_log_handler", lambda: remote)
    remote, ti = Mock(), new_task(try_number=1)
    _task_log.append(ti, "100% evicted")
    assert Path(remote.upload.call_args.args[0]).read_text().endswith("100% evicted\n")


@pytest.mark.skipif(AIRFLOW_V_3_0_PLUS, reason="Airflow 3's workers run in the tier `airflow`")
@pytest.mark.parametrize(("flag", "state"), [("true", "up_for_retry"), ("", "failed")])
def test_a_real_airflow_2_worker_records_a_retry_on_sigterm_while_one_is_left(airflow, tmp_path, flag, state):
    ti, started = new_task(try_number=1, state="queued"), tmp_path / "started"
    command = [sys.executable, "-m", "airflow", "tasks", "run", ti.dag_id, ti.task_id, ti.run_id, "--local"]
    with subprocess.Popen(command, env=os.environ | {"PODHERD_MAY_RETRY": flag, "STARTED": str(started)}) as worker:
        try:
            eventually("the task to start", started.exists)
        finally:
            worker.terminate()
    assert update(ti).state == state
