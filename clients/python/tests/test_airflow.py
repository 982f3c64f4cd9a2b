"""Real Airflow, podherd and API server. The tests play the kubelet and the worker."""

import os
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import pytest
from airflow.models.dagrun import DagRun
from airflow.models.log import Log
from airflow.utils.session import create_session
from kubernetes.client import V1ObjectMeta, V1Pod
from sqlalchemy import select

import podherd
from compare_watchers import compare
from podherd.airflow import PodherdKubernetesExecutor, _private, _watcher, _workers
from support.airflow import AIRFLOW_V_3_0_PLUS, key_of, new_task, update, workers_job
from support.cluster import Namespace, container, exited, running, statuses, waiting
from support.stack import renamed_provider
from support.waiting import eventually, until_next_second

REPOSITORY = Path(__file__).parents[3]
SUCCESS = ("success", None)
ISTIO = "istio-proxy"


def failed(reason):
    return ("failed", f"Pod failed because of {reason}")


def hold(space, ti, pod, code=0):
    """The worker reports its success, if it has one, and exits. The sidecar runs on."""
    update(ti, state="running" if code else "success")
    space.report(pod, "Running", {"base": exited(code), ISTIO: running()})


def sidecar_was_asked(server, pod):
    return any(pod in line and '"call":"ShutdownSidecar"' in line for line in server.log().splitlines())


def is_up(scheduler, server):
    return server.ready() and not scheduler.executor._workers._watcher.problem


def quit_sidecar(scheduler, server, pod, code=0):
    scheduler.until("podherd to ask the sidecar to quit", lambda: sidecar_was_asked(server, pod))
    assert not scheduler.space.is_deleted(pod)
    scheduler.space.report(pod, "Failed" if code else "Succeeded", {"base": exited(code), ISTIO: exited(0)})


@pytest.mark.parametrize("concurrently", [False, True])
def test_a_success_is_deleted_and_a_failure_is_kept(airflow, space, concurrently):
    airflow.configure("kubernetes_executor", async_pod_creation=concurrently)
    scheduler = airflow.start_scheduler()
    ti, pod = scheduler.run()
    space.finish(pod, 1)
    assert scheduler.result(ti) == failed("Error")
    scheduler.catch_up()
    assert [each["metadata"]["name"] for each in space.pods()] == [pod]


def test_a_result_waits_for_its_own_sidecar_and_no_other(airflow, server, space):
    airflow.configure("podherd", sidecar_timeout=3600)
    airflow.use_pods_with(ISTIO)
    scheduler = airflow.start_scheduler()
    (slow, slow_pod), (quick, quick_pod) = scheduler.run(ISTIO), scheduler.run(ISTIO)
    hold(space, slow, slow_pod)
    hold(space, quick, quick_pod, code=1)
    quit_sidecar(scheduler, server, quick_pod, code=1)
    assert scheduler.result(quick) == failed("Error")
    assert scheduler.results(slow) == []
    quit_sidecar(scheduler, server, slow_pod)
    assert scheduler.result(slow) == SUCCESS
    assert space.pod(slow_pod) is None


def test_a_helper_holds_its_pod_until_it_has_ended(airflow, serve, space):
    server = serve(profiles=[{"name": "airflow-executor", "never_stop": ["uploader"]}]).ready()
    airflow.configure("podherd", address=server.address, sidecar_timeout=1)
    airflow.use_pods_with("uploader")
    scheduler = airflow.start_scheduler()
    ti, pod = scheduler.run("uploader")
    update(ti, state="success")
    space.report(pod, "Running", {"base": exited(0), "uploader": running()})
    airflow.use_pods_with()
    scheduler.catch_up()
    assert not space.is_deleted(pod)
    space.report(pod, "Succeeded", {"base": exited(0), "uploader": exited(0)})
    assert scheduler.result(ti) == SUCCESS


def test_a_sidecar_that_never_stops_only_delays_the_result(airflow, space):
    airflow.configure("podherd", sidecar_timeout=1)
    airflow.use_pods_with(ISTIO)
    scheduler = airflow.start_scheduler()
    ti, pod = scheduler.run(ISTIO)
    hold(space, ti, pod)
    assert scheduler.result(ti) == SUCCESS
    assert space.is_deleted(pod)


@pytest.mark.parametrize("other", ["uploader", "otc-container"])
def test_a_container_that_may_be_at_work_keeps_its_pod_but_not_its_slot(airflow, space, other):
    airflow.configure("podherd", sidecar_timeout=1)
    airflow.use_pods_with(other)
    scheduler = airflow.start_scheduler()
    ti, pod = scheduler.run(other)
    update(ti, state="success")
    space.report(pod, "Running", {"base": exited(0), other: running()})
    scheduler.until("the slot to be free", lambda: not scheduler.executor.running)
    assert not space.is_deleted(pod)
    space.report(pod, "Succeeded", {"base": exited(0), other: exited(0)})
    scheduler.until("the pod's deletion", lambda: space.is_deleted(pod))


def test_a_sidecar_that_podherd_cannot_stop_gets_time_to_exit_by_itself(airflow, space):
    airflow.configure("podherd", sidecar_timeout=3600)
    airflow.use_pods_with("uploader")
    scheduler = airflow.start_scheduler()
    ti, pod = scheduler.run("uploader")
    update(ti, state="success")
    space.report(pod, "Running", {"base": exited(0), "uploader": running()})
    airflow.use_pods_with()
    scheduler.catch_up()
    assert not space.is_deleted(pod)
    space.report(pod, "Failed", {"base": exited(0), "uploader": exited(1)})
    assert scheduler.result(ti) == SUCCESS


@contextmanager
def real_scheduler(prelude="", **options):
    """Gives the one task that it has to run."""
    with create_session() as session:
        session.query(DagRun).update({"state": "failed"})
    ti = new_task()
    program = f"{prelude}\nfrom airflow.__main__ import main\nmain()"
    with subprocess.Popen([sys.executable, "-c", program, "scheduler", "--skip-serve-logs"], **options) as scheduler:
        try:
            yield ti
        finally:
            scheduler.terminate()


def test_a_real_scheduler_fails_a_preempted_task_that_exits_0(airflow, space):
    with real_scheduler() as ti:
        [pod] = eventually("the scheduler to launch a pod", space.pods)
        update(ti, state="running", **workers_job())
        space.preempt(pod["metadata"]["name"])
        eventually("the task to fail", lambda: update(ti).state == "failed")
    with create_session() as session:
        assert any("ended KILLED, Preempted" in (extra or "") for extra in session.scalars(select(Log.extra)))


def test_with_a_private_name_renamed_a_real_scheduler_warns_once_and_runs_its_tasks(airflow, space, tmp_path):
    with (tmp_path / "log").open("w") as log, real_scheduler(renamed_provider(tmp_path), stdout=log, stderr=log) as ti:
        for task in ("load", "report"):
            [pod] = eventually(f"the pod of {task}", lambda task=task: space.pods(f"task_id={task}"))
            update(ti, task, state="success")
            space.finish(name := pod["metadata"]["name"])
            eventually("the pod's deletion", lambda name=name: space.pod(name) is None)
    [warning] = [line for line in (tmp_path / "log").read_text().splitlines() if "podherd does not fit" in line]
    assert "KubernetesExecutor._change_state" in warning


def test_the_installed_airflow_fits_and_a_mismatch_is_counted(monkeypatch):
    assert _private.fits_executor()
    monkeypatch.setattr("airflow.providers.common.compat.sdk.Stats", stats := Mock())
    monkeypatch.setitem(_private._OPERATOR_NAMES, f"{_private._OPERATOR}.cleanup", ("a_new_parameter",))
    assert not _private.fits_operators.__wrapped__()
    stats.incr.assert_called_once_with("podherd.mismatches")


@pytest.mark.parametrize("broken", ["_database.find", "_database.settle", "_inquiry.about_pod", "Ledger.tick"])
def test_an_error_of_podherds_own_leaves_the_providers_result(airflow, space, monkeypatch, broken):
    airflow.configure("podherd", infrastructure_retries=1)
    monkeypatch.setattr(f"podherd.airflow._workers.{broken}", Mock(side_effect=RuntimeError("a bug")))
    scheduler = airflow.start_scheduler()
    ti, pod = scheduler.run()
    space.finish(pod, 1)
    assert scheduler.result(ti)[0] == "failed"


@pytest.mark.skipif(not AIRFLOW_V_3_0_PLUS, reason="Airflow 2 runs only tasks")
@pytest.mark.parametrize(("code", "state"), [(0, "success"), (1, "failed")])
def test_a_connection_test_is_the_providers_alone(airflow, space, code, state):
    from airflow.executors.workloads import TestConnection

    airflow.configure("podherd", infrastructure_retries=1)
    scheduler = airflow.start_scheduler()
    workload = TestConnection.make(connection_test_id=uuid.uuid4(), connection_id="warehouse", timeout=60)
    with create_session() as session:
        scheduler.executor.queue_workload(workload, session=session)
    space.finish(scheduler.next_pod([]), code)
    assert scheduler.until("its result", lambda: scheduler.events)[0][:2] == (workload.key, state)


def test_a_pod_that_is_deleted_while_pending_is_launched_again(airflow, space):
    scheduler = airflow.start_scheduler()
    _, first = scheduler.launch()
    scheduler.catch_up()
    space.delete(first)
    scheduler.next_pod([first])


def test_a_launch_is_retried_and_its_first_pod_speaks_no_more(airflow, server, space):
    scheduler = airflow.start_scheduler()
    ti, first = scheduler.launch()
    space.preempt(first, code=143)
    second = scheduler.next_pod([first])
    update(ti, state="running")
    scheduler.catch_up()
    server.kill()
    server.start()
    scheduler.until("podherd's return", lambda: is_up(scheduler, server))
    scheduler.catch_up()
    space.delete(first)
    scheduler.catch_up()
    assert scheduler.results(ti) == []
    update(ti, state="success")
    space.finish(second)
    assert scheduler.result(ti) == SUCCESS


@pytest.mark.parametrize("culprit", ["base", "setup"])
def test_a_launch_that_ends_in_error_is_not_retried(airflow, space, culprit):
    airflow.use_pods_with(initContainers=[container("setup")])
    scheduler = airflow.start_scheduler()
    ti, pod = scheduler.launch()
    base, setup = (exited(1), exited(0)) if culprit == "base" else (waiting("PodInitializing"), exited(1))
    space.report(pod, "Failed", {"base": base}, initContainerStatuses=statuses({"setup": setup}))
    assert scheduler.result(ti) == failed("Error" if culprit == "base" else "InitContainerFailed")


def test_fatal_pending_reasons_fail_a_task_but_a_throttled_pull_does_not(airflow, space):
    scheduler = airflow.start_scheduler()
    ti, first = scheduler.launch()
    space.report(first, "Pending", {"base": waiting("ErrImagePull", "pull QPS exceeded")})
    space.report(first, "Pending", {"base": waiting("ImagePullBackOff")})
    scheduler.catch_up()
    assert len(space.pods()) == 1
    space.report(first, "Pending", {"base": waiting("ErrImagePull", "not found")})
    second = scheduler.next_pod([first])
    space.report(second, "Failed", {}, reason="ProviderFailed")
    assert scheduler.result(ti) == failed("ProviderFailed")


def test_a_revoked_pod_gives_no_result_and_a_kept_pod_is_labelled_done(airflow, space):
    airflow.configure("kubernetes_executor", delete_worker_pods=False)
    scheduler = airflow.start_scheduler()
    ti, pod = scheduler.launch()
    scheduler.executor.revoke_task(ti=ti)
    ti, second = scheduler.run(ti=ti)
    space.finish(pod, 143)
    scheduler.catch_up()
    assert (scheduler.results(ti), key_of(ti) in scheduler.executor.running) == ([], True)
    assert len(space.pods("airflow_executor_done=True")) == 1
    assert not space.is_deleted(second)


@pytest.mark.parametrize("listed", [True, False])
def test_several_namespaces(airflow, space, listed):
    other = Namespace(space.kubeconfig)
    names = f"{space.name},{other.name}" if listed else ""
    airflow.configure("kubernetes_executor", multi_namespace_mode=True, multi_namespace_mode_namespace_list=names)
    scheduler = airflow.start_scheduler()
    override = {"pod_override": V1Pod(metadata=V1ObjectMeta(namespace=other.name))}
    ti, pod = scheduler.launch(space=other, executor_config=override)
    other.finish(pod, 1)
    assert scheduler.result(ti) == failed("Error")
    scheduler.catch_up()


def test_a_new_scheduler_adopts_what_runs_and_frees_what_finished_meanwhile(airflow, server, space):
    airflow.configure("podherd", sidecar_timeout=3600)
    airflow.configure("scheduler", orphaned_tasks_check_interval=1)
    airflow.use_pods_with(ISTIO)
    old = airflow.start_scheduler()
    (runs, runs_pod), (fails, fails_pod), (done, done_pod) = (old.run(ISTIO) for _ in range(3))
    old.executor.end()
    hold(space, fails, fails_pod, code=1)
    hold(space, done, done_pod)
    with podherd.Client(server.address) as client:
        client.wait_for(podherd.keys.airflow_executor(*done.key), namespace=space.name)

    new = airflow.start_scheduler()
    # As in Airflow, a task whose worker reported its success is not up for adoption.
    assert new.executor.try_adopt_task_instances([runs, fails]) == []
    quit_sidecar(new, server, fails_pod, code=1)
    assert new.result(fails) == failed("Error")
    quit_sidecar(new, server, done_pod)
    new.until("the finished pod's deletion", lambda: space.pod(done_pod) is None)
    hold(space, runs, runs_pod)
    quit_sidecar(new, server, runs_pod)
    assert new.result(runs) == SUCCESS


def test_adoption_takes_a_keys_newest_pod_and_frees_the_old_schedulers_slot(airflow, space):
    old = airflow.start_scheduler()
    ti, first = old.launch()
    until_next_second()
    space.report(first, "Failed", {}, reason="OutOfcpu")
    second = old.next_pod([first])
    update(ti, state="running")

    new = airflow.start_scheduler()
    assert new.executor.try_adopt_task_instances([ti]) == []
    old.until("the slot to be free", lambda: not old.executor.running)
    update(ti, state="success")
    space.finish(second)
    assert (new.result(ti), old.results(ti)) == (SUCCESS, [])


def test_a_remembered_pod_with_the_same_scheduler_key_and_name_gives_no_result(airflow, space):
    same_name = {"pod_override": V1Pod(metadata=V1ObjectMeta(name="fixed"))}
    old = airflow.start_scheduler()
    ti, pod = old.launch(executor_config=same_name)
    space.finish(pod)
    old.until("the pod's deletion", lambda: not space.pods())
    old.executor.end()

    new = airflow.start_scheduler(old.executor.job_id)
    assert new.run(ti=ti)[1] == pod
    new.catch_up()
    assert (new.results(ti), space.is_deleted(pod)) == ([], False)


def test_without_podherd_results_come_at_once_and_none_comes_twice(airflow, server, space, monkeypatch):
    monkeypatch.setattr(_workers, "log", log := Mock())
    monkeypatch.setattr(_workers, "Stats", stats := Mock())
    scheduler = airflow.start_scheduler()
    tasks, pods = zip(*(scheduler.run() for _ in range(5)), strict=True)
    before, fails, succeeds, vanishes, after = tasks
    space.finish(pods[0], 1)
    scheduler.result(before)

    server.kill()
    space.finish(pods[1], 1)
    update(succeeds, state="success")
    space.finish(pods[2])
    space.delete(pods[3])
    assert [scheduler.result(ti)[0] for ti in (fails, succeeds, vanishes)] == ["failed", "success", "failed"]
    assert space.pod(pods[2]) is None
    scheduler.until("the gauge", lambda: stats.gauge.call_args.args == ("podherd.executor.fallback", 1))
    server.start()
    server.ready()
    scheduler.until("podherd's return", lambda: log.info.called)
    space.preempt(pods[4])
    assert scheduler.result(after) == failed("Preempted")
    scheduler.catch_up()
    assert [len(scheduler.results(ti)) for ti in tasks] == [1] * 5
    assert (log.warning.call_count, stats.incr.call_count, stats.gauge.call_args.args[1]) == (1, 1, 0)


def test_with_fallback_after_a_result_waits_for_podherd(airflow, server, space):
    airflow.configure("podherd", fallback_after=3600)
    server.kill()
    scheduler = airflow.start_scheduler()
    ti, pod = scheduler.run()
    space.finish(pod, 1)
    scheduler.until("the provider's result", lambda: scheduler.executor._workers._waiting)
    server.start()
    assert scheduler.result(ti) == failed("Error")


def test_a_watch_that_is_refused_is_an_outage(airflow, server, space, monkeypatch):
    monkeypatch.setattr(_watcher, "_RETRY_DELAY_AFTER_REFUSAL", 0.2)
    monkeypatch.setattr(_watcher, "log", log := Mock())
    server.kill()
    server.start("--namespace", "default")
    scheduler = airflow.start_scheduler()
    ti, pod = scheduler.run()
    scheduler.until("two refusals", lambda: log.error.call_count >= 2)
    space.finish(pod, 1)
    assert scheduler.result(ti) == failed(None)
    server.kill()
    server.start()
    scheduler.until("the outage's end", lambda: is_up(scheduler, server))
    scheduler.catch_up()


def test_a_pod_that_podherd_does_not_know_is_left_to_the_provider(airflow, serve, space):
    blind = serve(profiles=[{"name": name, "selectors": ["never"]} for name in ("airflow-executor", "generic")])
    airflow.configure("podherd", address=blind.ready().address)
    scheduler = airflow.start_scheduler()
    ti, pod = scheduler.run()
    space.finish(pod, 1)
    assert scheduler.result(ti) == failed(None)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [("token_file", "/nonexistent", "token_file: can't read"), ("mode", "on", "mode must be enforce")],
)
def test_bad_settings_are_named_and_the_scheduler_runs_as_stock(airflow, space, monkeypatch, key, value, cause):
    monkeypatch.setattr("airflow.providers.common.compat.sdk.Stats.gauge", gauge := Mock())
    errors = []
    log = Mock(exception=lambda *_: errors.append(str(sys.exc_info()[1])))
    monkeypatch.setattr(PodherdKubernetesExecutor, "log", log)
    airflow.configure("podherd", **{key: value})
    scheduler = airflow.start_scheduler()
    [error] = errors
    assert f"[podherd] {cause}" in error
    ti, pod = scheduler.run()
    space.finish(pod, 1)
    assert scheduler.result(ti) == failed(None)
    gauge.assert_any_call("podherd.executor.fallback", 1)


def test_the_comparison_in_the_docs_is_current(kubeconfig):
    table = compare(os.environ["PODHERD_BIN"], REPOSITORY / "tests/traces")
    assert table in (REPOSITORY / "tests/traces/README.md").read_text()
