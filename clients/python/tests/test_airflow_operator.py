"""The real operator and trigger, podherd and API server. The tests play the kubelet."""

import pickle
import signal
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from functools import cached_property
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml
from airflow.exceptions import AirflowConfigException, TaskDeferralError
from airflow.providers.cncf.kubernetes.callbacks import KubernetesPodOperatorCallback
from airflow.providers.cncf.kubernetes.operators.job import KubernetesJobOperator
from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.providers.cncf.kubernetes.operators.spark_kubernetes import SparkKubernetesOperator
from airflow.providers.cncf.kubernetes.utils.pod_manager import PodManager, PodNotFoundException
from airflow.providers.common.compat.sdk import (
    DAG,
    AirflowException,
    AirflowFailException,
    AirflowSkipException,
    TaskGroup,
)
from kubernetes import client

from podherd import v1
from podherd.airflow import (
    JobFailed,
    PodFailed,
    PodherdKubernetesJobOperator,
    PodherdKubernetesPodOperator,
    PodherdPodMixin,
    PodherdPodTrigger,
    _judge,
    _settings,
    _sidecars,
    _stock,
    task_policy,
)
from podherd.airflow._cause import describe
from podherd.airflow._inquiry import Inquiry
from podherd.airflow._pod_judge import PodJudge, failed_only_by
from support.cluster import as_json, exited, running, statuses, waiting
from support.operators import Try, arguments
from support.waiting import eventually

ISTIO = "istio-proxy"
VAULT = "vault-agent"
COLLECTOR = "otc-container"


@pytest.fixture(params=[False, True], ids=["plain", "deferred"])
def start(request, space, server, monkeypatch):
    monkeypatch.setenv("AIRFLOW__PODHERD__ADDRESS", server.address)

    def start(kind=PodherdKubernetesPodOperator, ti=None, **others):
        options = arguments(space, deferrable=request.param, config_file=space.kubeconfig, **others)
        return Try(space, lambda: kind(**options), **ti or {})

    return start


@pytest.fixture
def configure(monkeypatch):
    return lambda key, value: monkeypatch.setenv(f"AIRFLOW__PODHERD__{key.upper()}", str(value))


@pytest.fixture
def spy(monkeypatch):
    """Notes the calls of a method, and gives a function that waits for one whose arguments pass a test."""

    def spy(owner, name):
        calls, method = [], getattr(owner, name)

        def noting(*args, **options):
            calls.append(args)
            return method(*args, **options)

        monkeypatch.setattr(owner, name, noting)
        return lambda is_it=lambda *_: True: eventually(f"a call of {name}", lambda: any(is_it(*c) for c in calls))

    return spy


def switched(kind):
    def make(**options):
        task_policy(task := kind(**options))
        return task

    return make


by_policy = switched(KubernetesPodOperator)


def hold(space, pod):
    """Keeps a deleted pod in place."""
    as_json(space.api.patch_namespaced_pod, pod, space.name, {"metadata": {"finalizers": ["example.com/hold"]}})


def was_asked_to_stop_sidecars(server):
    return '"call":"ShutdownSidecar"' in server.log()


def verdict_of(attempt):
    with pytest.raises(PodFailed) as failure:
        attempt.result()
    return failure.value.task


def test_a_success_is_one_and_its_pod_is_deleted(start, space):
    attempt = start(base_container_name="work")
    pod = attempt.next_pod("work")
    assert space.pod(pod)["metadata"]["annotations"]["podherd.dev/main-container"] == "work"
    space.finish(pod, main="work")
    assert (attempt.result(), space.pod(pod)) == (None, None)


@pytest.mark.parametrize("kind", [PodherdKubernetesPodOperator, by_policy])
@pytest.mark.parametrize("goes", [False, True])
def test_a_preempted_pod_that_exits_0_fails_with_the_cause(start, space, kind, goes):
    attempt = start(kind, skip_on_exit_code=[0])
    pod = attempt.next_pod("base")
    eventually("the operator to have its pod", attempt.has_attached)
    space.preempt(pod)
    if goes and space.pod(pod):
        space.delete(pod)
    with pytest.raises(PodFailed, match=f"{pod} ended KILLED, Preempted: .*the infrastructure's fault, exit code 0"):
        attempt.result()


def test_retries_are_for_the_infrastructure_and_counted_over_the_tasks_tries(start, space, configure):
    configure("infrastructure_retries", 1)
    attempt = start(retries=1, ti={"max_tries": 1})
    space.preempt(attempt.next_pod("base"))
    space.preempt(attempt.next_pod("base"))
    assert verdict_of(attempt).reason == "Preempted"

    second = start(retries=1, ti={"run_id": attempt.run_id, "try_number": 2, "max_tries": 1})
    space.preempt(second.next_pod("base"))
    assert verdict_of(second).reason == "Preempted"

    cleared = start(retries=1, ti={"run_id": attempt.run_id, "try_number": 3, "max_tries": 3})
    space.preempt(cleared.next_pod("base"))
    space.finish(cleared.next_pod("base"), 3)
    verdict = verdict_of(cleared)
    assert (verdict.reason, verdict.exit_code, verdict.fault) == ("Error", 3, v1.FAULT_USER)


def test_a_pod_that_its_node_refuses_is_retried_and_a_fixed_name_waits_to_be_free(start, space, configure, spy):
    until_waiting_for_the_name = spy(PodJudge, "wait_for_name")
    configure("infrastructure_retries", 2)
    attempt = start(name="fixed", random_name_suffix=False)
    space.report(attempt.next_pod(), "Failed", {}, reason="OutOfcpu")
    pod = attempt.next_pod("base")
    hold(space, pod)
    space.preempt(pod)
    until_waiting_for_the_name(lambda judge: judge.verdict.reason == "Preempted")
    assert not attempt.is_done()
    as_json(space.api.patch_namespaced_pod, pod, space.name, {"metadata": {"finalizers": None}})
    space.delete(pod)
    space.finish(attempt.next_pod("base"))
    assert attempt.result() is None


def test_a_pods_own_exit_code_still_skips(start, space):
    attempt = start(skip_on_exit_code=[7])
    space.finish(attempt.next_pod("base"), 7)
    with pytest.raises(AirflowSkipException):
        attempt.result()


def test_a_sidecar_is_stopped_and_its_exit_does_not_count(start, space, server):
    attempt = start(sidecars=[VAULT])
    pod = attempt.next_pod("base", VAULT)
    space.report(pod, "Running", {"base": exited(0), VAULT: running()})
    eventually("podherd to be asked", lambda: was_asked_to_stop_sidecars(server))
    assert not space.is_deleted(pod)
    space.report(pod, "Failed", {"base": exited(0), VAULT: exited(1)})
    assert attempt.result() is None


@pytest.mark.parametrize("kind", [PodherdKubernetesPodOperator, by_policy])
def test_where_the_provider_waits_for_no_sidecar_neither_does_podherd(start, space, configure, kind):
    configure("sidecar_timeout", 3600)
    attempt = start(kind, sidecars=[ISTIO, "uploader"], on_finish_action="delete_active_pod")
    pod = attempt.next_pod("base", ISTIO, "uploader")
    space.report(pod, "Running", {"base": exited(0), ISTIO: running(), "uploader": running()})
    assert (attempt.result(), space.is_deleted(pod)) == (None, True)


@pytest.mark.parametrize(("flush_timeout", "is_stopped"), [(3600, False), (0, True)])
def test_under_the_policy_a_collector_is_stopped_only_after_its_time(
    start, space, monkeypatch, flush_timeout, is_stopped
):
    attempts, stop = [], _sidecars.stop
    monkeypatch.setattr(
        _sidecars, "stop", lambda *args, **others: attempts.append(stop(*args, **others)) or attempts[-1]
    )
    attempt = start(by_policy, sidecars=[COLLECTOR], executor_config={"podherd": {"flush_timeout": flush_timeout}})
    pod = attempt.next_pod("base", COLLECTOR)
    space.report(pod, "Running", {"base": exited(0), COLLECTOR: running()})
    assert eventually("an attempt", lambda: attempts)[0].asked == ({COLLECTOR} if is_stopped else set())
    assert not space.is_deleted(pod)
    space.report(pod, "Succeeded", {"base": exited(0), COLLECTOR: exited(0)})
    assert attempt.result() is None


def test_a_pod_that_is_kept_loses_its_proxy(start, space, spy):
    until_stopping = spy(_sidecars, "begin_to_stop")
    attempt = start(by_policy, sidecars=[ISTIO], on_finish_action="keep_pod")
    pod = attempt.next_pod("base", ISTIO)
    space.report(pod, "Running", {"base": exited(0), ISTIO: running()})
    assert (attempt.result(), space.is_deleted(pod)) == (None, False)
    until_stopping(lambda _, task, *__: task.pod_name == pod)


def test_an_unknown_container_is_given_up_on_except_under_the_policy(start, space, configure, spy):
    until_refused = spy(_sidecars, "stop")
    configure("sidecar_timeout", 1)
    strict = start(by_policy, sidecars=["uploader"])
    waited_for = strict.next_pod("base", "uploader")
    attempt = start(sidecars=["uploader"], on_finish_action="delete_active_pod")
    for pod in (waited_for, given_up := attempt.next_pod("base", "uploader")):
        space.report(pod, "Running", {"base": exited(0), "uploader": running()})
    assert (attempt.result(), space.is_deleted(given_up)) == (None, True)
    until_refused(lambda _, task, *__: task.pod_name == waited_for)
    assert not space.is_deleted(waited_for)
    space.report(waited_for, "Failed", {"base": exited(0), "uploader": exited(1)})
    with pytest.raises(AirflowException, match="returned a failure"):
        strict.result()


def test_under_the_policy_a_pod_that_goes_while_another_container_works_is_no_success(start, space, configure, server):
    configure("sidecar_timeout", 1)
    attempt = start(by_policy, sidecars=["uploader"])
    pod = attempt.next_pod("base", "uploader")
    space.report(pod, "Running", {"base": exited(0), "uploader": running()})
    eventually("podherd to refuse", lambda: was_asked_to_stop_sidecars(server))
    space.delete(pod)
    with pytest.raises(AirflowException, match="uploader had not succeeded"):
        attempt.result()


@pytest.mark.parametrize(("stopped", "expected"), [({"proxy"}, True), (set(), False), ({"base"}, False)])
def test_under_the_policy_only_a_sidecar_that_podherd_stopped_may_exit_with_an_error(stopped, expected):
    containers = [Mock(state=Mock(terminated=Mock(exit_code=code))) for code in (0, 143)]
    containers[0].name, containers[1].name = "base", "proxy"
    assert failed_only_by(Mock(status=Mock(phase="Failed", container_statuses=containers)), stopped) is expected


def test_an_earlier_tries_pod_that_is_being_deleted_is_not_attached_to(start, space, spy):
    until_watching = spy(PodJudge, "wait_out_deletion")
    first = start()
    pod = first.next_pod("base")
    hold(space, pod)
    space.delete(pod, grace=30)
    second = start(name="second", ti={"run_id": first.run_id, "try_number": 2})
    until_watching(lambda judge: judge.operator.name == "second")
    space.finish(pod, 143)
    space.finish(second.next_pod("base"))
    assert (second.result(), verdict_of(first).reason) == (None, "Deleted")


@pytest.fixture
def start_plain(space, server, configure):
    configure("address", server.address)
    return lambda kind: Try(space, lambda: kind(**arguments(space, config_file=space.kubeconfig)))


def test_a_subclass_runs_once_around_a_retry_and_each_of_its_pods_is_judged(start_plain, space, configure):
    configure("infrastructure_retries", 1)
    done = []

    class TwoSteps(PodherdKubernetesPodOperator):
        def execute(self, context):
            for step in ("extract", "load"):
                self.pod = self.pod_request_obj = None
                self.arguments = [*self.arguments, step]
                super().execute(context)
                done.append(step)

    attempt = start_plain(TwoSteps)
    space.preempt(attempt.next_pod("base"))
    second = attempt.next_pod("base")
    assert space.pod(second)["spec"]["containers"][0]["args"] == ["extract"]
    space.finish(second)
    space.finish(attempt.next_pod("base"), 7)
    assert (verdict_of(attempt).exit_code, done) == (7, ["extract"])


def test_a_subclass_decides_what_a_pods_own_exit_means_but_not_a_preemption(start_plain, space):
    class Picky(KubernetesPodOperator):
        def cleanup(self, pod, remote_pod, *args, **kwargs):
            statuses = remote_pod.status.container_statuses or []
            if any(each.state.terminated and each.state.terminated.exit_code == 3 for each in statuses):
                raise AirflowFailException("do not retry")

    class Operator(PodherdPodMixin, Picky):
        pass

    tolerated = start_plain(Operator)
    space.finish(tolerated.next_pod("base"), 2)
    assert tolerated.result() is None
    final = start_plain(Operator)
    space.finish(final.next_pod("base"), 3)
    with pytest.raises(AirflowFailException):
        final.result()
    preempted = start_plain(Operator)
    space.preempt(preempted.next_pod("base"), 2)
    assert verdict_of(preempted).reason == "Preempted"


def test_the_providers_limits_on_the_start_hold(start, space):
    slow = start(startup_timeout_seconds=2)
    slow.next_pod()
    with pytest.raises(PodFailed, match="did not start and is SCHEDULED"):
        slow.result()
    bad = start(startup_timeout_seconds=3600)
    space.report(bad.next_pod(), "Pending", {"base": waiting("InvalidImageName")})
    with pytest.raises(PodFailed, match=r"did not start.*InvalidImageName"):
        bad.result()


def test_a_deferred_task_keeps_its_execution_timeout(space, server, configure):
    configure("address", server.address)
    options = arguments(space, deferrable=True, config_file=space.kubeconfig, execution_timeout=timedelta(seconds=5))
    attempt = Try(space, lambda: PodherdKubernetesPodOperator(**options))
    pod = attempt.next_pod("base")
    with pytest.raises(AirflowException):
        attempt.result()
    assert space.is_deleted(pod)


def test_with_fallback_after_a_short_outage_loses_no_verdict(start, space, server, configure, spy):
    until_asking = spy(Inquiry, "ask")
    configure("fallback_after", 3600)
    attempt = start()
    pod = attempt.next_pod("base")
    server.kill()
    hold(space, pod)
    space.preempt(pod)
    until_asking()
    server.start()
    assert verdict_of(attempt).reason == "Preempted"


@pytest.mark.parametrize("code", [0, 1])
@pytest.mark.parametrize("outage", [signal.SIGKILL, signal.SIGSTOP])
def test_an_outage_leaves_the_result_to_the_provider_in_time(start, space, server, monkeypatch, code, outage):
    monkeypatch.setattr(_judge, "Stats", stats := Mock())
    attempt = start()
    pod = attempt.next_pod("base")
    server.process.send_signal(outage)
    space.finish(pod, code)
    if code:
        with pytest.raises(AirflowException, match="returned a failure"):
            attempt.result()
    else:
        assert attempt.result() is None
    stats.incr.assert_called_once_with("podherd.operator.fallbacks")


def test_podherd_is_used_again_once_it_is_back(start, space, server):
    server.kill()
    attempt = start()
    pod = attempt.next_pod("base")
    eventually("the operator to have its pod", attempt.has_attached)
    server.start()
    server.ready()
    space.preempt(pod)
    assert verdict_of(attempt).reason == "Preempted"


def test_an_error_of_podherds_own_leaves_the_result_to_the_provider(start, space, monkeypatch):
    monkeypatch.setattr(Inquiry, "ask", Mock(side_effect=RuntimeError("a bug")))
    attempt = start()
    space.finish(pod := attempt.next_pod("base"))
    assert (attempt.result(), space.pod(pod)) == (None, None)


def test_a_subclass_that_catches_the_failure_keeps_the_last_word(start, space):
    caught = []

    class Tolerant(KubernetesPodOperator):
        def execute_sync(self, context):
            with noting(caught):
                return super().execute_sync(context)

        def trigger_reentry(self, context, event):
            with noting(caught):
                return super().trigger_reentry(context, event)

    class MixinFirst(PodherdPodMixin, Tolerant):
        pass

    for kind, end in (
        (switched(Tolerant), space.finish),
        (switched(Tolerant), space.preempt),
        (MixinFirst, space.finish),
    ):
        attempt = start(kind)
        end(attempt.next_pod("base"), 3)
        assert attempt.result() is None
    assert [error.task.reason for error in caught[:2]] == ["Error", "Preempted"]


@contextmanager
def noting(errors):
    try:
        yield
    except AirflowException as error:
        errors.append(error)


@pytest.mark.parametrize("state", ["restarting", "success", "running"])
def test_a_killed_task_is_left_to_the_provider_unless_it_is_its_worker_that_goes(start_plain, space, state):
    attempt = start_plain(by_policy)
    pod = attempt.next_pod("base")
    hold(space, pod)
    eventually("the operator to have its pod", attempt.has_attached)
    attempt.ti.get_task_states.return_value = {attempt.run_id: {"load": state}}
    attempt.operator.on_kill()
    space.finish(pod, 143)
    if state == "running":
        assert verdict_of(attempt).reason == "Deleted"
    else:
        assert attempt.result() is None


def test_a_pod_that_goes_before_its_uid_is_read_still_has_its_cause(start, space):
    class Slow(PodherdKubernetesPodOperator):
        def get_or_create_pod(self, *args, **options):
            pod = super().get_or_create_pod(*args, **options)
            space.preempt(pod.metadata.name)
            if space.pod(pod.metadata.name):
                space.delete(pod.metadata.name)
            return pod

    with pytest.raises(PodFailed, match="ended KILLED, Preempted"):
        start(Slow).result()


def test_a_finished_pod_that_is_deleted_before_the_operator_reads_it_is_a_success(start, space):
    class Slow(PodherdKubernetesPodOperator):
        def await_pod_start(self, pod):
            self.finish_unseen()
            return super().await_pod_start(pod)

        def defer(self, **arguments):
            try:
                super().defer(**arguments)
            finally:
                self.finish_unseen()

        def finish_unseen(self):
            space.finish(self.pod.metadata.name)
            space.delete(self.pod.metadata.name)

    assert start(Slow).result() is None


@pytest.mark.parametrize("goes", [False, True])
def test_pod_callbacks_come_in_pairs_across_a_retry(start, space, configure, goes):
    configure("infrastructure_retries", 1)
    calls = []
    names = ("on_pod_creation", "on_pod_completion", "on_pod_teardown", "on_pod_cleanup")
    members = {name: staticmethod(lambda name=name, **_: calls.append(name)) for name in names}
    attempt = start(callbacks=type("Noting", (KubernetesPodOperatorCallback,), members))
    first = attempt.next_pod("base")
    eventually("the first callback", lambda: calls)
    if not goes:
        hold(space, first)
    space.preempt(first, 143)
    if goes and space.pod(first):
        space.delete(first)
    space.finish(attempt.next_pod("base"))
    assert (attempt.result(), calls) == (None, [*names, *names])


def test_a_pod_whose_init_container_failed_is_not_waited_for(start, space):
    attempt = start(init_containers=[client.V1Container(name="setup", image="setup")])
    inits = statuses({"setup": exited(4)})
    space.report(attempt.next_pod(), "Failed", {"base": waiting("PodInitializing")}, initContainerStatuses=inits)
    assert verdict_of(attempt).reason == "InitContainerFailed"


@pytest.mark.parametrize(
    ("own", "is_judged"),
    [({"infrastructure_retries": 0}, True), ({"mode": "off"}, False), ({"mode": "observe"}, False)],
)
def test_a_task_sets_its_own_retries_opts_out_or_only_observes(start, space, configure, monkeypatch, own, is_judged):
    configure("infrastructure_retries", 5)
    monkeypatch.setattr(_stock, "Stats", stats := Mock())
    attempt = start(by_policy, executor_config={"podherd": own})
    hold(space, pod := attempt.next_pod("base"))
    space.preempt(pod)
    if is_judged:
        assert verdict_of(attempt).reason == "Preempted"
    else:
        assert attempt.result() is None
    differences = [call.args for call in stats.incr.call_args_list]
    assert differences == [("podherd.observe.differences",)] * (own == {"mode": "observe"})


def test_a_task_that_the_release_deferred_resumes(space, server, configure):
    """The trigger's path and arguments are as the release stored them, with its one retry used."""
    configure("address", server.address)
    configure("infrastructure_retries", 1)
    uid = space.start("old")
    stored = {
        "pod_name": "old",
        "pod_namespace": space.name,
        "base_container_name": "base",
        "trigger_start_time": datetime.now(timezone.utc),
        "in_cluster": False,
        "config_dict": yaml.safe_load(Path(space.kubeconfig).read_text()),
        "trigger_kwargs": {"podherd_uid": uid, "podherd_retries": 1},
    }
    options = arguments(space, deferrable=True, config_file=space.kubeconfig)
    attempt = Try(space, lambda: by_policy(**options), trigger=PodherdPodTrigger(**stored))
    hold(space, "old")
    space.preempt("old")
    assert verdict_of(attempt).reason == "Preempted"


def test_an_event_that_the_release_wrote_keeps_its_verdict_without_podherd(space, configure):
    configure("address", "127.0.0.1:1")
    verdict = '{"uid": "u", "podName": "old", "state": "TASK_STATE_KILLED", "reason": "Evicted"}'
    event = {"status": "failed", "namespace": space.name, "name": "old", "message": "", "podherd_uid": "u"}
    operator = by_policy(**arguments(space, deferrable=True, config_file=space.kubeconfig))
    with pytest.raises(PodFailed, match="ended KILLED, Evicted") as failure:
        operator.trigger_reentry({"ti": Mock()}, event | {"podherd_retries": 0, "podherd_verdict": verdict})
    assert isinstance(failure.value, PodNotFoundException)


def test_a_job_whose_pod_is_preempted_and_exits_0_runs_again_and_then_fails(start, space, configure):
    configure("infrastructure_retries", 1)
    options = {"wait_until_job_complete": True, "job_poll_interval": 0.1, "name": "nightly"}
    # The controller then always waits for a deleted pod's exit, and counts an exit 0 as a success.
    spec = client.V1JobSpec(template=client.V1PodTemplateSpec(), pod_replacement_policy="Failed")
    options["full_job_spec"] = client.V1Job(metadata=client.V1ObjectMeta(), spec=spec)

    class Patient(KubernetesJobOperator):
        def get_pods(self, *args, **others):
            eventually("the Job's pod", lambda: space.pods(f"job-name={self.job.metadata.name}"))
            self.known = super().get_pods(*args, **others)
            return self.known

    attempt = start(switched(Patient), **options)
    for _ in range(2):
        pod = attempt.next_pod("base")
        eventually("the operator to have the pod", lambda: getattr(attempt.operator, "known", None))
        attempt.operator.known = None
        space.preempt(pod)
        space.delete(pod)
    with pytest.raises(JobFailed, match=r"Job .*/job-nightly-.* ended KILLED, Preempted") as failure:
        attempt.result()
    assert failure.value.job.retryable


@pytest.mark.parametrize("is_down", [False, True])
def test_a_job_that_succeeds_is_a_success(start, space, server, is_down):
    if is_down:
        server.kill()
    attempt = start(PodherdKubernetesJobOperator, wait_until_job_complete=True, job_poll_interval=0.1)
    space.finish(attempt.next_pod("base"))
    assert attempt.result() is None


def test_a_job_that_its_time_to_live_removes_between_two_polls_has_its_verdict(space, server, configure):
    class Late(KubernetesJobOperator):
        def get_pods(self, *args, **others):
            name = self.job.metadata.name
            [pod] = eventually("the Job's pod", lambda: space.pods(f"job-name={name}"))
            pods = super().get_pods(*args, **others)
            space.finish(pod["metadata"]["name"])
            eventually("the Job to go", lambda: not self.job_client.list_namespaced_job(space.name).items)
            return pods

    configure("address", server.address)
    options = arguments(space, config_file=space.kubeconfig, wait_until_job_complete=True, ttl_seconds_after_finished=0)
    assert Try(space, lambda: switched(Late)(**options)).result() is None


@pytest.fixture
def start_short_lived_job(space, server, configure):
    """Each Job's pod meets the next of `endings`, and its time to live removes the Job before the trigger's poll."""

    def start(*endings, kind=KubernetesJobOperator):
        remaining = list(endings)

        class Late(kind):
            def get_pods(self, *args, **others):
                [pod] = eventually("the Job's pod", lambda: space.pods(f"job-name={self.job.metadata.name}"))
                pods = super().get_pods(*args, **others)
                space.report(pod["metadata"]["name"], "Running", {"base": running()})
                remaining.pop(0)(pod["metadata"]["name"])
                eventually("the Job to go", lambda: not self.job_client.list_namespaced_job(space.name).items)
                return pods

        options = arguments(space, config_file=space.kubeconfig, wait_until_job_complete=True, deferrable=True)
        return Try(space, lambda: switched(Late)(ttl_seconds_after_finished=0, backoff_limit=0, **options))

    configure("address", server.address)
    return start


def test_a_short_lived_deferred_job_has_its_verdict_and_its_retries(start_short_lived_job, space, configure):
    def preempt(pod):
        space.preempt(pod, 143)
        space.delete(pod)

    configure("infrastructure_retries", 1)
    attempt = start_short_lived_job(preempt, space.finish)
    assert attempt.result() is None
    assert attempt.xcoms()["job"]["metadata"]["name"] == attempt.xcoms()["job_name"]
    with pytest.raises(JobFailed, match="Preempted"):
        start_short_lived_job(preempt, preempt).result()


@pytest.mark.parametrize("case", ["down", "observing", "own execute_complete"])
def test_a_short_lived_deferred_job_otherwise_fails_as_stock(start_short_lived_job, space, server, configure, case):
    class Checking(KubernetesJobOperator):
        def execute_complete(self, context, event):
            raise AirflowFailException("The Job wrote no rows")

    if case == "down":
        server.kill()
    configure("mode", "observe" if case == "observing" else "enforce")
    kind = Checking if case == "own execute_complete" else KubernetesJobOperator
    with pytest.raises(TaskDeferralError):
        start_short_lived_job(space.finish, kind=kind).result()


def test_a_pod_that_podherd_does_not_watch_is_left_to_the_provider_at_once(start, space, server, configure):
    configure("fallback_after", 3600)
    server.kill()
    server.start("--namespace", "default")
    server.ready()
    attempt = start()
    space.finish(attempt.next_pod("base"))
    assert attempt.result() is None


def test_bad_settings_fail_the_task_before_it_has_a_pod(start, space, configure):
    configure("infrastructure_retries", -1)
    with pytest.raises(AirflowConfigException, match="infrastructure_retries must be at least 0"):
        start().result()
    assert space.pods() == []


def test_the_mixin_has_a_preempted_spark_application_submitted_again(space, server, configure):
    """The test plays the Spark operator too."""

    class Operator(PodherdPodMixin, SparkKubernetesOperator):
        pass

    configure("address", server.address)
    configure("infrastructure_retries", 1)
    group, plural, main = "sparkoperator.k8s.io", "sparkapplications", "spark-kubernetes-driver"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1beta2", "served": True, "storage": True, "schema": schema, "subresources": {"status": {}}}
    names = {"plural": plural, "kind": "SparkApplication"}
    spec = {"group": group, "scope": "Namespaced", "names": names, "versions": [version]}
    definitions = client.ApiextensionsV1Api(space.api.api_client)
    metadata = {"name": f"{plural}.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved"}}
    as_json(definitions.create_custom_resource_definition, {"metadata": metadata, "spec": spec})

    def is_established():
        conditions = as_json(definitions.read_custom_resource_definition, metadata["name"])["status"]["conditions"]
        return any(each["type"] == "Established" and each["status"] == "True" for each in conditions or [])

    eventually("the new kind", is_established)
    objects, where = client.CustomObjectsApi(space.api.api_client), (group, "v1beta2", space.name, plural)
    seen = set()

    def next_driver():
        def new():
            assert not attempt.is_done(), attempt.result()
            items = objects.list_namespaced_custom_object(*where)["items"]
            return [each for each in items if each["metadata"]["name"] not in seen]

        [application] = eventually("a new application", new)
        seen.add(name := application["metadata"]["name"])
        labels = application["spec"]["driver"]["labels"] | {"spark-role": "driver", "spark-app-selector": name}
        space.start(f"{name}-driver", labels=labels, main=main)
        status = {"status": {"applicationState": {"state": "RUNNING"}}}
        objects.patch_namespaced_custom_object_status(*where, name, status)
        eventually("the operator to follow the driver", lambda: name in str(operator.remote_pod))
        return f"{name}-driver"

    template = {"apiVersion": f"{group}/v1beta2", "kind": "SparkApplication", "spec": {"driver": {}, "executor": {}}}
    options = {"kubernetes_conn_id": None, "in_cluster": False, "config_file": space.kubeconfig, "get_logs": False}
    operator = Operator(task_id="load", namespace=space.name, template_spec=template, **options)
    attempt = Try(space, lambda: operator)
    space.preempt(next_driver(), main=main)
    space.finish(next_driver(), main=main)
    assert (attempt.result(), objects.list_namespaced_custom_object(*where)["items"]) == (None, [])


def test_the_policy_switches_pod_and_job_operators_but_not_one_with_its_own_pod_manager():
    class OwnManager(KubernetesPodOperator):
        @cached_property
        def pod_manager(self):
            return PodManager(self.client)

    with DAG("sales", schedule=None):
        plain = KubernetesPodOperator(task_id="plain")
        mapped = KubernetesPodOperator.partial(task_id="mapped").expand(image=["a", "b"])
        job, spark = KubernetesJobOperator(task_id="job"), SparkKubernetesOperator(task_id="spark")
        own = OwnManager(task_id="own")
    for task in (plain, plain, mapped, job, spark, own):
        task_policy(task)
    assert (isinstance(plain, PodherdPodMixin), plain.task_type) == (True, "KubernetesPodOperator")
    assert isinstance(mapped.unmap({"image": "a"}), PodherdPodMixin)
    assert isinstance(spark, PodherdPodMixin)
    assert isinstance(job, PodherdKubernetesJobOperator)
    assert type(own) is OwnManager


def test_a_dags_settings_reach_a_task_with_an_executor_config_of_its_own():
    with DAG("sales", schedule=None, default_args={"executor_config": {"podherd": {"mode": "off"}}}):
        plain = KubernetesPodOperator(task_id="plain", executor_config={"pod_template_file": "big.yaml"})
        mapped = KubernetesPodOperator.partial(task_id="mapped", executor_config={"a": 1}).expand(image=["a"])
        back_in = KubernetesPodOperator(task_id="back_in", executor_config={"podherd": {"mode": "enforce"}})
        misspelt = KubernetesPodOperator(task_id="misspelt", executor_config={"podherd": {"retries": 1}})
    for task in (plain, mapped, back_in):
        task_policy(task)
    assert plain.executor_config == {"pod_template_file": "big.yaml", "podherd": {"mode": "off"}}
    assert mapped.executor_config == {"a": 1, "podherd": {"mode": "off"}}
    assert (type(plain), isinstance(back_in, PodherdPodMixin)) == (KubernetesPodOperator, True)
    with pytest.raises(AirflowConfigException, match=r"\['podherd'\]\['retries'\] is unknown"):
        task_policy(misspelt)


def test_a_groups_settings_come_before_the_dags():
    def defaults(**settings):
        return {"default_args": {"executor_config": {"podherd": settings}}}

    with (
        DAG("sales", schedule=None, **defaults(infrastructure_retries=2, mode="observe")),
        TaskGroup("invoices", **defaults(infrastructure_retries=0, flush_timeout=1)),
        TaskGroup("mail", **defaults(flush_timeout=5)),
    ):
        plain = KubernetesPodOperator(task_id="plain", executor_config={"a": 1})
        mapped = KubernetesPodOperator.partial(task_id="mapped", executor_config={"a": 1}).expand(image=["a"])
    for task in (plain, mapped):
        task_policy(task)
        assert task.executor_config["podherd"] == {"mode": "observe", "infrastructure_retries": 0, "flush_timeout": 5}


def test_a_mistake_in_a_tasks_settings_is_no_import_error_while_podherd_is_off(configure):
    configure("mode", "off")
    assert type(by_policy(task_id="load", executor_config={"podherd": {"retries": 1}})) is KubernetesPodOperator


@pytest.mark.parametrize(
    ("mode", "mistake"),
    [
        ("observe", {"retries": 1}),
        ("observe", {"mode": "on"}),
        ("observe", "off"),
        ("enforce", {"mode": "observe", "flush_timeout": -1}),
    ],
)
def test_a_mistake_in_an_observed_tasks_settings_is_only_a_warning(configure, caplog, mode, mistake):
    configure("mode", mode)
    with DAG("sales", schedule=None, default_args={"executor_config": {"podherd": mistake}}):
        inheriting = by_policy(task_id="inheriting", executor_config={"a": 1})
        explicit = PodherdKubernetesPodOperator(task_id="explicit")
    assert type(inheriting) is KubernetesPodOperator
    assert "podherd leaves the task inheriting to stock Airflow: executor_config['podherd']" in caplog.text
    assert _judge.settings_of(explicit) is None


def test_a_mode_may_have_any_letter_case(configure):
    configure("address", "127.0.0.1:1")
    configure("mode", "Observe")
    assert _judge.settings_of(by_policy(task_id="load")).mode is _settings.Mode.OBSERVE
    assert type(by_policy(task_id="load", executor_config={"podherd": {"mode": "OFF"}})) is KubernetesPodOperator


def test_an_unknown_mode_is_said_once_and_is_stock_airflow(configure, caplog):
    configure("mode", "watch")
    assert {type(by_policy(task_id=name)) for name in ("load", "report")} == {KubernetesPodOperator}
    assert _judge.settings_of(PodherdKubernetesPodOperator(task_id="load")) is None
    assert caplog.text.count("mode must be enforce, observe or off, not 'watch'") == 1


@pytest.mark.parametrize("kind", [KubernetesPodOperator, KubernetesJobOperator])
def test_a_switched_task_can_be_pickled(kind):
    with DAG("sales", schedule=None):
        plain = kind(task_id="plain", image="a")
        mapped = kind.partial(task_id="mapped").expand(image=["a"])
    for task in (plain, mapped):
        task_policy(task)
    copy = pickle.loads(pickle.dumps(plain))
    assert (type(copy), copy.image) == (type(plain), "a")
    assert pickle.loads(pickle.dumps(mapped)).operator_class is type(plain) is not kind


def test_a_pods_text_cannot_forge_a_log_line():
    task = v1.Task(namespace="etl", pod_name="a", state=v1.TASK_STATE_FAILED, reason="Error", message="é\n\x1b[2J")
    assert describe(task) == r"Pod etl/a ended FAILED, Error: é\n\x1b[2J"
