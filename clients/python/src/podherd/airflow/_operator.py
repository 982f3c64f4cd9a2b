"""The pod operator."""

import copy
from collections.abc import Callable
from functools import cached_property, partial
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from airflow.configuration import conf
from airflow.providers.cncf.kubernetes.kubernetes_helper_functions import add_unique_suffix
from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.providers.cncf.kubernetes.triggers.pod import KubernetesPodTrigger
from airflow.providers.common.compat.sdk import AirflowException, Stats
from kubernetes.client import V1PodStatus
from kubernetes.client.rest import ApiException

from podherd import is_failure, v1
from podherd.airflow._cause import describe
from podherd.airflow._pod_manager import PodherdPodManager, was_cut_short
from podherd.airflow._settings import Settings
from podherd.airflow._trigger import FALLBACK_KEY, RETRIES_KEY, UID_KEY, PodherdPodTrigger, verdict_in
from podherd.airflow._watched_pod import WatchedPod

_MAIN_CONTAINER_ANNOTATION = "podherd.dev/main-container"

if TYPE_CHECKING:
    from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator as _Operator
else:
    _Operator = object


class PodFailed(AirflowException):  # type: ignore[misc]
    """A pod did not succeed. Callbacks get it as `context["exception"]`."""

    # podherd's verdict, with `reason`, `fault`, `retryable` and `exit_code`.
    task: v1.Task
    log_lines: list[str]


class PodherdPodMixin(_Operator):  # type: ignore[misc]
    """Gives a subclass of KubernetesPodOperator podherd's verdicts. It goes first among the base classes."""

    # False leaves containers that podherd can't stop to the provider, which waits for them and counts their failure.
    ignores_other_containers = True

    pod: Any
    pod_request_obj: Any
    _watched: WatchedPod | None = None
    _is_tolerated = False
    # Starts over from within a subclass's `execute`, which must not run twice.
    _start_over: Callable[[], Any] | None = None
    _retries_used = 0

    @cached_property
    def _podherd_settings(self) -> Settings:
        return Settings.read(conf)

    @cached_property
    def pod_manager(self) -> PodherdPodManager:
        others = {"kube_client": self.client, "callbacks": self.callbacks}
        return PodherdPodManager(self._watch, self.ignores_other_containers, **others)

    def build_pod_request_obj(self, *args: Any, **kwargs: Any) -> Any:
        pod = super().build_pod_request_obj(*args, **kwargs)
        if self.base_container_name != "base":
            main = {_MAIN_CONTAINER_ANNOTATION: self.base_container_name}
            pod.metadata.annotations = main | (pod.metadata.annotations or {})
        return pod

    def get_or_create_pod(self, *args: Any, **kwargs: Any) -> Any:
        # Bad settings fail the task before it has a pod.
        _ = self._podherd_settings
        self._watched = None
        pod = super().get_or_create_pod(*args, **kwargs)
        # The provider attaches even to an earlier try's pod that is being deleted.
        if pod.metadata.deletion_timestamp:
            watched = self._watch(pod)
            if (verdict := watched.wait_for_verdict()) and is_failure(verdict):
                self.log.info("Not attaching to an earlier try's pod. %s", describe(verdict))
                self.patch_already_checked(pod, reraise=False)
                self._leave(watched)
                pod = super().get_or_create_pod(*args, **kwargs)
        return pod

    def execute_sync(self, context: Any) -> Any:
        self._begin(self.execute_sync, context)
        return self._with_verdict(context, partial(super().execute_sync, context))

    def execute_async(self, context: Any) -> Any:
        self._begin(self.execute_async, context)
        return super().execute_async(context)

    def await_pod_completion(self, pod: Any) -> None:
        """Follows the logs, and waits for the main container."""
        watched = self._watch(pod)
        try:
            super().await_pod_completion(pod)
        except ApiException as error:
            if error.status != HTTPStatus.NOT_FOUND or not watched.wait_for_verdict():
                raise
        if was_cut_short(watched.wait_for_verdict()):
            raise AirflowException("The pod was ended from outside")

    def defer(self, *, trigger: Any, **others: Any) -> Any:
        # A subclass's own trigger knows how to reach its cluster, so it stays. The verdict is then read after it.
        if type(trigger) is KubernetesPodTrigger:
            trigger = PodherdPodTrigger(**trigger.serialize()[1])
        if isinstance(trigger, KubernetesPodTrigger):
            trigger.trigger_kwargs |= {UID_KEY: self._watch(self.pod).uid, RETRIES_KEY: self._retries_used}
        return super().defer(trigger=trigger, **others)

    def trigger_reentry(self, context: Any, event: dict[str, Any]) -> Any:
        if event["status"] == "timeout":
            self._watched = None
            return super().trigger_reentry(context, event)
        self._retries_used = max(self._retries_used, event.get(RETRIES_KEY, 0))
        if self._watched is None or self._watched.name != event["name"]:
            name = (event["namespace"], event["name"], event.get(UID_KEY, ""))
            self._watched = WatchedPod(self._podherd_settings, *name, self.log)
        watched = self._watched
        watched.resume(verdict_in(event), event.get(FALLBACK_KEY, False))
        if event["status"] in ("success", "failed"):
            watched.wait_for_verdict()
        else:
            watched.catch_up()
        if verdict := watched.verdict:
            event = event | {"status": "failed" if is_failure(verdict) else "success", "message": describe(verdict)}
        resume = super().trigger_reentry

        def run() -> Any:
            result = resume(context, event)
            watched.is_gone |= self.pod is None
            return result

        return self._with_verdict(context, run)

    def cleanup(self, pod: Any, remote_pod: Any, *args: Any, **kwargs: Any) -> None:
        """The provider judges the pod by its phase, and then deletes it."""
        if watched := self._watched:
            watched.catch_up()
        if not (watched and (verdict := watched.verdict)):
            return super().cleanup(pod, remote_pod, *args, **kwargs)  # type: ignore[no-any-return]
        if is_failure(verdict):
            self._last_lines(watched)
            remote_pod = _in_phase(remote_pod, "Failed")
        elif self.ignores_other_containers or _failed_only_by(remote_pod, watched.stopped):
            remote_pod = _in_phase(remote_pod, "Succeeded")
        super().cleanup(pod, remote_pod, *args, **kwargs)
        # The provider would have raised, so a subclass has chosen to accept this exit code.
        has_own_error = verdict.exit_code and verdict.reason_container == self.base_container_name
        self._is_tolerated = bool(has_own_error and remote_pod and not self._killed and not was_cut_short(verdict))
        return None

    def patch_already_checked(self, pod: Any, *, reraise: bool = True) -> None:
        """The label keeps a retry from attaching to the pod. Spark's operator sets it only on an up-to-date copy."""
        verdict = self._watched.verdict if self._watched else None
        if verdict is None:
            super().patch_already_checked(pod, reraise=reraise)
        elif not verdict.pod_deleted:
            KubernetesPodOperator.patch_already_checked(self, pod, reraise=reraise)

    def _watch(self, pod: Any) -> WatchedPod:
        if self._watched is None or self._watched.name != pod.metadata.name:
            # The provider discards the pod that the API server gave back, and names can be reused.
            uid = pod.metadata.uid or self.pod_manager.read_pod(pod).metadata.uid
            self._watched = WatchedPod(self._podherd_settings, pod.metadata.namespace, pod.metadata.name, uid, self.log)
        return self._watched

    def _begin(self, execute: Callable[[Any], Any], context: Any) -> None:
        """Forgets any earlier pod, and notes how to start another like the coming one."""
        request = copy.deepcopy(self.pod_request_obj)

        def start_over() -> Any:
            self.pod_request_obj = request
            if hasattr(self, "_setup_spark_configuration"):
                self.name: str = self.create_job_name()
                self._setup_spark_configuration(context)
            elif request and self.random_name_suffix:
                request.metadata.name = add_unique_suffix(name=request.metadata.name)
            return execute(context)

        self._watched, self._is_tolerated, self._start_over = None, False, start_over

    def _with_verdict(self, context: Any, run: Callable[[], Any]) -> Any:
        """Runs the provider's code. A failed pod's verdict takes the place of whatever that makes of it."""
        try:
            result = run()
        except PodFailed:
            raise
        except Exception as error:
            verdict = self._watched.verdict if self._watched else None
            # `skip_on_exit_code`, a callback or a subclass may give a pod's own exit another meaning.
            if not (verdict and is_failure(verdict) and (was_cut_short(verdict) or _is_providers(error))):
                raise
            self.log.debug("The verdict takes the place of the provider's error", exc_info=True)
            result, self._is_tolerated = None, False

        watched = self._watched
        if watched is None or watched.verdict is None or self._is_tolerated:
            return result
        if not is_failure(watched.verdict):
            if watched.is_gone and not self.ignores_other_containers and (names := watched.unfinished_containers()):
                raise AirflowException(f"Pod {watched.name} is gone, and {', '.join(names)} had not succeeded")
            return result
        if self._take_retry(watched, context):
            self._leave(watched)
            self.pod = self.remote_pod = self.pod_request_obj = None
            # After a deferral this is a new object, which no `execute` has prepared.
            return self._start_over() if self._start_over else self.execute(context)
        lines = self._last_lines(watched)
        failure = PodFailed("\n".join([describe(watched.verdict), *(["Its last lines:", *lines] if lines else [])]))
        failure.task, failure.log_lines = watched.verdict, lines
        raise failure

    def _last_lines(self, watched: WatchedPod) -> list[str]:
        return watched.last_lines() if self.get_logs else []

    def _take_retry(self, watched: WatchedPod, context: Any) -> bool:
        verdict, allowed = watched.verdict, self._podherd_settings.infrastructure_retries
        if not (verdict and verdict.retryable) or self._killed or self._retries_used >= allowed:
            return False
        # Clearing a task sets `max_tries` anew, and gives it all its retries back.
        ti = context["ti"]
        first_try = min(ti.try_number, ti.max_tries - (self.retries or 0) + 1)
        labels = self._get_ti_pod_labels(context, include_try_number=False)
        used = max(self._retries_used, watched.count_earlier_losses(labels, first_try))
        if used >= allowed:
            return False
        self._retries_used = used + 1
        self.log.warning("%s. Starting a new pod: infrastructure retry %d of %d", describe(verdict), used + 1, allowed)
        Stats.incr("podherd.operator.infrastructure_retries")
        return True

    def _leave(self, watched: WatchedPod) -> None:
        """The next pod may need this one's name."""
        if not self.random_name_suffix and self._is_being_deleted(watched):
            watched.wait_until_gone()
        self._watched = None

    def _is_being_deleted(self, watched: WatchedPod) -> bool:
        pods = self.client.list_namespaced_pod(watched.namespace, field_selector=f"metadata.name={watched.name}")
        return any(pod.metadata.uid == watched.uid and pod.metadata.deletion_timestamp for pod in pods.items)


class PodherdKubernetesPodOperator(PodherdPodMixin, KubernetesPodOperator):  # type: ignore[misc]
    """A KubernetesPodOperator that takes its result from podherd. It has the same arguments."""


def _in_phase(pod: Any, phase: str) -> Any:
    if pod is None:
        return None
    pod = copy.deepcopy(pod)
    pod.status = pod.status or V1PodStatus()
    pod.status.phase = phase
    return pod


def _failed_only_by(pod: Any, stopped: set[str]) -> bool:
    """Whether the pod failed, and only by the exit codes of sidecars that were told to quit."""
    if not (pod and pod.status and pod.status.phase == "Failed"):
        return False
    exits = {each.name: each.state.terminated for each in pod.status.container_statuses or []}
    failed = {name for name, exit in exits.items() if exit is None or exit.exit_code}
    return bool(failed) and failed <= stopped


def _is_providers(error: Exception) -> bool:
    """Whether it is the provider's own way to say that a pod failed."""
    kind = type(error)
    return kind is AirflowException or kind.__module__.startswith(("airflow.providers.cncf.", "kubernetes."))
