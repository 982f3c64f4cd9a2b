"""Real Airflow, podherd and API server. The tests play the kubelet and the worker."""

import os
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
from airflow.exceptions import AirflowConfigException, AirflowException
from airflow.models.dagrun import DagRun
from airflow.models.log import Log
from airflow.utils.session import create_session
from kubernetes.client import V1ObjectMeta, V1Pod
from sqlalchemy import select

import podherd
from compare_watchers import compare
from podherd.airflow import _errands, _fallback, _ledger, _watcher
from support.airflow import new_task, update, workers_job
from support.cluster import Namespace, container, exited, running, statuses, waiting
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


def test_a_real_scheduler_fails_a_preempted_task_that_exits_0(airflow, space):
    with create_session() as session:
        session.query(DagRun).update({"state": "failed"})
    ti = new_task()
    with subprocess.Popen([sys.executable, "-m", "airflow", "scheduler", "--skip-serve-logs"]) as scheduler:
        try:
            [pod] = eventually("the scheduler to launch a pod", space.pods)
            update(ti, state="running", **workers_job())
            space.preempt(pod["metadata"]["name"])
            eventually("the task to fail", lambda: update(ti).state == "failed")
        finally:
            scheduler.terminate()
    with create_session() as session:
        assert any("ended KILLED, Preempted" in (extra or "") for extra in session.scalars(select(Log.extra)))


def test_a_launch_is_retried_and_its_first_pod_speaks_no_more(airflow, server, space):
    scheduler = airflow.start_scheduler()
    ti, first = scheduler.launch()
    space.preempt(first, code=143)
    second = scheduler.next_pod([first])
    update(ti, state="running")
    server.kill()
    server.start()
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
    assert (scheduler.results(ti), ti.key in scheduler.executor.running) == ([], True)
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


def test_tasks_wait_while_podherd_is_down(airflow, server, space, monkeypatch):
    monkeypatch.setattr(_ledger, "SEARCH_INTERVAL", 0.5)
    server.kill()
    scheduler = airflow.start_scheduler()
    (runs, runs_pod), (ends, ends_pod), (vanishes, vanishes_pod) = (scheduler.run() for _ in range(3))
    space.finish(ends_pod, 1)
    space.delete(vanishes_pod)
    some_searches_later = time.monotonic() + 1.5
    scheduler.until("time to pass", lambda: time.monotonic() > some_searches_later)
    assert len(scheduler.executor.running) == 3

    server.start()
    assert scheduler.result(ends) == failed("Error")
    assert scheduler.result(vanishes) == failed("PodNotFound")
    assert scheduler.executor.running == {runs.key}
    server.kill()
    space.delete(runs_pod)
    server.start()
    assert scheduler.result(runs) == failed("PodNotFound")


def test_a_recorded_outcome_frees_its_slot_while_podherd_is_down_and_its_pod_goes_later(airflow, server, space):
    scheduler = airflow.start_scheduler()
    (runs, _), (ends, pod) = scheduler.run(), scheduler.run()
    server.kill()
    update(ends, state="success")
    space.finish(pod)
    scheduler.until("the slot to be free", lambda: scheduler.executor.running == {runs.key})
    server.start()
    scheduler.until("the pod's deletion", lambda: space.pod(pod) is None)
    assert scheduler.results(ends) == []


def test_the_providers_watcher_stands_in_and_no_result_is_given_twice(airflow, server, space, monkeypatch):
    monkeypatch.setattr(_fallback, "log", log := Mock())
    monkeypatch.setattr(_fallback, "Stats", stats := Mock())
    airflow.configure("podherd", fallback_after=0)
    scheduler = airflow.start_scheduler()
    (before, before_pod), (during, during_pod), (after, after_pod) = (scheduler.run() for _ in range(3))
    space.finish(before_pod, 1)
    scheduler.result(before)

    server.kill()
    space.finish(during_pod, 1)
    assert scheduler.result(during)[0] == "failed"
    assert stats.gauge.call_args.args == ("podherd.executor.fallback", 1)
    server.start()
    scheduler.until("podherd's return", lambda: log.info.called)
    space.preempt(after_pod)
    assert scheduler.result(after) == failed("Preempted")
    scheduler.catch_up()
    assert [len(scheduler.results(ti)) for ti in (before, during, after)] == [1, 1, 1]
    assert (log.warning.call_count, stats.incr.call_count, stats.gauge.call_args.args[1]) == (1, 1, 0)


def test_a_watch_that_is_refused_later_on_is_an_outage(airflow, server, space, monkeypatch):
    monkeypatch.setattr(_watcher, "_RETRY_DELAY_AFTER_REFUSAL", 0.2)
    monkeypatch.setattr(_watcher, "log", log := Mock())
    scheduler = airflow.start_scheduler()
    ti, pod = scheduler.run()
    scheduler.catch_up()
    server.kill()
    server.start("--namespace", "default")
    scheduler.until("two refusals", lambda: log.error.call_count >= 2)
    server.kill()
    space.delete(pod)
    server.start()
    assert scheduler.result(ti) == failed("PodNotFound")
    scheduler.until("the outage's end", lambda: not scheduler.executor.kube_scheduler.kube_watchers[space.name].outage)


def test_a_pod_that_podherd_does_not_know_is_not_failed_while_it_exists(airflow, serve, monkeypatch):
    monkeypatch.setattr(_ledger, "SEARCH_INTERVAL", 0.1)
    monkeypatch.setattr(_errands, "log", log := Mock())
    blind = serve(profiles=[{"name": name, "selectors": ["never"]} for name in ("airflow-executor", "generic")])
    airflow.configure("podherd", address=blind.address)
    scheduler = airflow.start_scheduler()
    ti, _ = scheduler.run()
    scheduler.until("two searches", lambda: log.error.call_count >= 2)
    assert scheduler.executor.running == {ti.key}


def test_a_refused_watch_stops_the_scheduler(airflow):
    airflow.configure("podherd", cluster="misspelt")
    with pytest.raises(AirflowException, match=r"INVALID_ARGUMENT.*misspelt"):
        airflow.start_scheduler().until("the refusal", lambda: False)


def test_bad_settings_are_named(airflow):
    airflow.configure("podherd", token_file="/nonexistent")
    with pytest.raises(AirflowConfigException, match=r"\[podherd\] token_file: can't read"):
        airflow.start_scheduler()


def test_the_comparison_in_the_docs_is_current(kubeconfig):
    table = compare(os.environ["PODHERD_BIN"], REPOSITORY / "tests/traces")
    assert table in (REPOSITORY / "docs/airflow.md").read_text()
