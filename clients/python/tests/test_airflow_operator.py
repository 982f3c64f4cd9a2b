"""The real operator and trigger, podherd and API server. The tests play the kubelet."""

from datetime import timedelta
from unittest.mock import Mock

import pytest
from airflow.exceptions import AirflowConfigException
from airflow.providers.cncf.kubernetes.operators.job import KubernetesJobOperator
from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.providers.cncf.kubernetes.operators.spark_kubernetes import SparkKubernetesOperator
from airflow.providers.cncf.kubernetes.utils.pod_manager import PodManager
from airflow.providers.common.compat.sdk import DAG, AirflowException, AirflowFailException, AirflowSkipException
from kubernetes import client

from podherd import v1
from podherd.airflow import PodFailed, PodherdKubernetesPodOperator, PodherdPodMixin, _follower, _operator, task_policy
from podherd.airflow._cause import describe
from podherd.airflow._follower import Follower
from podherd.airflow._watched_pod import WatchedPod
from support.cluster import as_json, exited, running, waiting
from support.operators import Try, arguments
from support.waiting import eventually

ISTIO = "istio-proxy"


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


def by_policy(**options):
    task_policy(task := KubernetesPodOperator(**options))
    return task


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
def test_a_preempted_pod_that_exits_0_fails_with_the_cause(start, space, spy, kind, goes):
    until_told = spy(Follower, "_note")
    attempt = start(kind, skip_on_exit_code=[0])
    pod = attempt.next_pod("base")
    until_told(lambda _, task: task.pod_name == pod and task.state == v1.TASK_STATE_RUNNING)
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
    until_waiting_for_the_name = spy(WatchedPod, "wait_until_gone")
    configure("infrastructure_retries", 2)
    attempt = start(name="fixed", random_name_suffix=False)
    space.report(attempt.next_pod(), "Failed", {}, reason="OutOfcpu")
    pod = attempt.next_pod("base")
    as_json(space.api.patch_namespaced_pod, pod, space.name, {"metadata": {"finalizers": ["example.com/hold"]}})
    space.preempt(pod)
    until_waiting_for_the_name(lambda watched: watched.uid == space.pod(pod)["metadata"]["uid"])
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
    attempt = start(sidecars=[ISTIO])
    pod = attempt.next_pod("base", ISTIO)
    space.report(pod, "Running", {"base": exited(0), ISTIO: running()})
    eventually("podherd to be asked", lambda: '"call":"ShutdownSidecar"' in server.log())
    assert not space.is_deleted(pod)
    space.report(pod, "Failed", {"base": exited(0), ISTIO: exited(1)})
    assert attempt.result() is None


def test_an_unknown_container_is_given_up_on_except_under_the_policy(start, space, configure, spy):
    until_provider_waits = spy(PodManager, "await_pod_completion")
    configure("sidecar_timeout", 1)
    switched = start(by_policy, sidecars=["uploader"])
    waited_for = switched.next_pod("base", "uploader")
    attempt = start(sidecars=["uploader"])
    for pod in (waited_for, attempt.next_pod("base", "uploader")):
        space.report(pod, "Running", {"base": exited(0), "uploader": running()})
    assert attempt.result() is None
    until_provider_waits(lambda _, pod, *__: pod.metadata.name == waited_for)
    assert not space.is_deleted(waited_for)
    space.report(waited_for, "Failed", {"base": exited(0), "uploader": exited(1)})
    with pytest.raises(AirflowException, match="returned a failure"):
        switched.result()


def test_under_the_policy_a_pod_that_goes_while_another_container_works_is_no_success(start, space, configure, spy):
    until_provider_waits = spy(PodManager, "await_pod_completion")
    configure("sidecar_timeout", 1)
    attempt = start(by_policy, sidecars=["uploader"])
    pod = attempt.next_pod("base", "uploader")
    space.report(pod, "Running", {"base": exited(0), "uploader": running()})
    until_provider_waits()
    space.delete(pod)
    with pytest.raises(AirflowException, match="uploader had not succeeded"):
        attempt.result()


@pytest.mark.parametrize(("stopped", "expected"), [({"proxy"}, True), (set(), False), ({"base"}, False)])
def test_under_the_policy_only_a_sidecar_that_podherd_stopped_may_exit_with_an_error(stopped, expected):
    containers = [Mock(state=Mock(terminated=Mock(exit_code=code))) for code in (0, 143)]
    containers[0].name, containers[1].name = "base", "proxy"
    assert (
        _operator._failed_only_by(Mock(status=Mock(phase="Failed", container_statuses=containers)), stopped) is expected
    )


def test_an_earlier_tries_pod_that_is_being_deleted_is_not_attached_to(start, space, spy):
    until_watching = spy(PodherdPodMixin, "_watch")
    first = start()
    pod = first.next_pod("base")
    as_json(space.api.patch_namespaced_pod, pod, space.name, {"metadata": {"finalizers": ["example.com/hold"]}})
    space.delete(pod, grace=30)
    second = start(name="second", ti={"run_id": first.run_id, "try_number": 2})
    until_watching(lambda operator, found: operator.name == "second" and found.metadata.name == pod)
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
    with pytest.raises(Exception, match=r"took too long|returned a failure"):
        slow.result()
    bad = start(startup_timeout_seconds=3600)
    space.report(bad.next_pod(), "Pending", {"base": waiting("InvalidImageName")})
    with pytest.raises(Exception, match=r"InvalidImageName|returned a failure"):
        bad.result()


def test_a_deferred_task_keeps_its_execution_timeout(space, server, configure):
    configure("address", server.address)
    options = arguments(space, deferrable=True, config_file=space.kubeconfig, execution_timeout=timedelta(seconds=5))
    attempt = Try(space, lambda: PodherdKubernetesPodOperator(**options))
    pod = attempt.next_pod("base")
    with pytest.raises(AirflowException):
        attempt.result()
    assert space.is_deleted(pod)


def test_a_short_outage_loses_no_verdict(start, space, server, spy):
    until_health = spy(Follower, "_note_health")
    attempt = start()
    pod = attempt.next_pod("base")
    server.kill()
    as_json(space.api.patch_namespaced_pod, pod, space.name, {"metadata": {"finalizers": ["example.com/hold"]}})
    space.preempt(pod)
    until_health(lambda follower, problem, _: follower.name == pod and problem)
    server.start()
    assert verdict_of(attempt).reason == "Preempted"


@pytest.mark.parametrize("code", [0, 1])
def test_a_long_outage_leaves_the_result_to_the_provider(start, space, server, configure, monkeypatch, code):
    monkeypatch.setattr(_follower, "Stats", stats := Mock())
    configure("fallback_after", 1)
    server.kill()
    attempt = start()
    space.finish(attempt.next_pod("base"), code)
    if code:
        with pytest.raises(AirflowException, match="returned a failure"):
            attempt.result()
    else:
        assert attempt.result() is None
    assert stats.incr.call_count <= 1


def test_podherd_is_used_again_once_it_is_back(start, space, server, configure, monkeypatch):
    monkeypatch.setattr(_follower, "Stats", stats := Mock())
    configure("fallback_after", 0)
    attempt = start()
    pod = attempt.next_pod("base")
    server.kill()
    eventually("the fallback", lambda: stats.incr.called)
    server.start()
    server.ready()
    space.preempt(pod)
    assert (verdict_of(attempt).reason, stats.incr.call_count) == ("Preempted", 1)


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
        eventually(
            "the operator to follow the driver", lambda: getattr(operator._watched, "name", "") == f"{name}-driver"
        )
        return f"{name}-driver"

    template = {"apiVersion": f"{group}/v1beta2", "kind": "SparkApplication", "spec": {"driver": {}, "executor": {}}}
    options = {"kubernetes_conn_id": None, "in_cluster": False, "config_file": space.kubeconfig, "get_logs": False}
    operator = Operator(task_id="load", namespace=space.name, template_spec=template, **options)
    attempt = Try(space, lambda: operator)
    space.preempt(next_driver(), main=main)
    space.finish(next_driver(), main=main)
    assert (attempt.result(), objects.list_namespaced_custom_object(*where)["items"]) == (None, [])


def test_the_policy_switches_pod_operators_and_no_others():
    with DAG("sales", schedule=None):
        plain = KubernetesPodOperator(task_id="plain")
        mapped = KubernetesPodOperator.partial(task_id="mapped").expand(image=["a", "b"])
        job = KubernetesJobOperator(task_id="job")
    for task in (plain, plain, mapped, job):
        task_policy(task)
    assert (isinstance(plain, PodherdPodMixin), plain.task_type) == (True, "KubernetesPodOperator")
    assert isinstance(mapped.unmap({"image": "a"}), PodherdPodMixin)
    assert type(job) is KubernetesJobOperator


def test_a_pods_text_cannot_forge_a_log_line():
    task = v1.Task(namespace="etl", pod_name="a", state=v1.TASK_STATE_FAILED, reason="Error", message="é\n\x1b[2J")
    assert describe(task) == r"Pod etl/a ended FAILED, Error: é\n\x1b[2J"
