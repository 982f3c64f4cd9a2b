"""The pod operator. It overrides only public methods, and each of them runs the provider's."""

import copy
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property, partial
from typing import Any

from airflow.providers.cncf.kubernetes.callbacks import ExecutionMode, KubernetesPodOperatorCallback
from airflow.providers.cncf.kubernetes.kubernetes_helper_functions import add_unique_suffix
from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.providers.cncf.kubernetes.triggers.pod import KubernetesPodTrigger
from airflow.providers.common.compat.sdk import AirflowException
from kubernetes.client import V1ObjectMeta, V1Pod

from podherd.airflow import _judge
from podherd.airflow._plugin import is_still_running
from podherd.airflow._pod_judge import PodJudge
from podherd.airflow._settings import Mode, Settings
from podherd.airflow._stock import contained
from podherd.airflow._trigger import RETRIES_KEY, UID_KEY, PodherdPodTrigger

_MAIN_CONTAINER_ANNOTATION = "podherd.dev/main-container"


class PodherdPodMixin(KubernetesPodOperator):  # type: ignore[misc]
    """Gives a subclass of KubernetesPodOperator podherd's verdicts.

    Put it last among the base classes. The subclass then sees a verdict as it would see the provider's own result.
    """

    # False leaves containers that podherd can't stop to the provider, which waits for them and counts their failure.
    ignores_other_containers = True
    # In `mode = observe`, why the policy would otherwise not touch this class.
    podherd_leaves_alone = ""

    pod: Any
    pod_request_obj: Any
    callbacks: list[Any]
    # Set while the provider's code runs.
    _podherd_judge: PodJudge | None = None
    # Starts over from within a subclass's `execute`, which must not run twice.
    _podherd_start_over: Callable[[], Any] | None = None
    _podherd_retries = 0
    _podherd_is_killed = False

    @cached_property
    def _podherd_settings(self) -> Settings | None:
        return _judge.settings_of(self)

    def execute_sync(self, context: Any) -> Any:
        self._note_how_to_start_over(PodherdPodMixin.execute_sync, context)
        return self._judged(context, partial(super().execute_sync, context))

    def execute_async(self, context: Any) -> Any:
        self._note_how_to_start_over(PodherdPodMixin.execute_async, context)
        return super().execute_async(context)

    def trigger_reentry(self, context: Any, event: dict[str, Any]) -> Any:
        self._podherd_retries = max(self._podherd_retries, event.get(RETRIES_KEY, 0))
        return self._judged(context, partial(super().trigger_reentry, context, event), event)

    def on_kill(self) -> None:
        self._podherd_is_killed = True
        super().on_kill()

    def get_or_create_pod(self, pod_request_obj: Any, context: Any) -> Any:
        if not (settings := self._podherd_settings):
            return super().get_or_create_pod(pod_request_obj, context)
        if self.base_container_name != "base":
            main = {_MAIN_CONTAINER_ANNOTATION: self.base_container_name}
            pod_request_obj.metadata.annotations = main | (pod_request_obj.metadata.annotations or {})
        pod = super().get_or_create_pod(pod_request_obj, context)
        # The provider attaches even to an earlier try's pod that is being deleted.
        if pod.metadata.deletion_timestamp and settings.mode is Mode.ENFORCE and self._is_lost(pod, settings, context):
            pod = super().get_or_create_pod(pod_request_obj, context)
        return pod

    def await_pod_completion(self, pod: Any) -> None:
        can_never_start = False
        if judge := self._podherd_judge:
            with contained(self.log, "check the pod's start"):
                can_never_start = judge.can_never_start()
        if can_never_start:
            raise AirflowException("The pod failed before its base container had started")
        super().await_pod_completion(pod)

    def is_istio_enabled(self, pod: Any) -> bool:
        """The provider asks this once it has read the XCom. A yes has it go by the base container alone."""
        has_istio: bool = super().is_istio_enabled(pod)
        if (judge := self._podherd_judge) and not self._podherd_is_killed:
            with contained(self.log, "see to the pod's sidecars"):
                judge.see_to_sidecars(provider_waits=not (has_istio or self.do_xcom_push))
                return has_istio or judge.judges_by_base(pod)
        return has_istio

    def cleanup(self, *args: Any, **kwargs: Any) -> Any:
        if self._podherd_judge and not self._podherd_is_killed:
            with contained(self.log, "get the pod's verdict"):
                self._podherd_judge.learn()
        return super().cleanup(*args, **kwargs)

    def defer(self, *, trigger: Any, **others: Any) -> Any:
        if isinstance(trigger, KubernetesPodTrigger) and (settings := self._podherd_settings):
            # A subclass's own trigger knows how to reach its cluster, so it stays. The verdict is read after it.
            if type(trigger) is KubernetesPodTrigger and settings.mode is Mode.ENFORCE:
                with contained(self.log, "make its trigger"):
                    trigger = PodherdPodTrigger(**trigger.serialize()[1])
            trigger.trigger_kwargs = trigger.trigger_kwargs | {RETRIES_KEY: self._podherd_retries}
            with contained(self.log, "read the pod's UID"):
                trigger.trigger_kwargs[UID_KEY] = self._uid_of(self.pod)
        return super().defer(trigger=trigger, **others)

    def _uid_of(self, pod: Any) -> str:
        """The provider discards the pod that the API server gave back. Empty if it has already gone."""
        if pod.metadata.uid:
            return str(pod.metadata.uid)
        pods = self.client.list_namespaced_pod(
            pod.metadata.namespace, field_selector=f"metadata.name={pod.metadata.name}"
        )
        return next((each.metadata.uid for each in pods.items), "")

    def _is_lost(self, pod: Any, settings: Settings, context: Any) -> bool:
        with contained(self.log, "judge an earlier try's pod"), closing(PodJudge(self, settings, context)) as judge:
            judge.follow(pod)
            if judge.wait_out_deletion():
                judge.wait_for_name()
                return True
        return False

    def _note_how_to_start_over(self, execute: Callable[[Any, Any], Any], context: Any) -> None:
        request = copy.deepcopy(self.pod_request_obj)

        def start_over() -> Any:
            # Its `execute` submits the application, whose driver is the pod.
            if spark := next((base for base in type(self).__mro__ if base.__name__ == "SparkKubernetesOperator"), None):
                return spark.execute(self, context)  # type: ignore[attr-defined]
            self.pod_request_obj = request
            if request and self.random_name_suffix:
                request.metadata.name = add_unique_suffix(name=request.metadata.name)
            return execute(self, context)

        self._podherd_start_over = start_over

    def _judged(self, context: Any, run: Callable[[], Any], event: dict[str, Any] | None = None) -> Any:
        """Runs the provider's code, and then lets the verdict amend its outcome."""
        if not (settings := self._podherd_settings):
            return run()
        result = error = ruling = None
        with closing(PodJudge(self, settings, context, event)) as judge, self._hooked(judge) as calls:
            try:
                result = run()
            except Exception as raised:
                error = raised
            with contained(self.log, "judge the pod"):
                if not self._podherd_is_killed:
                    ruling = judge.rule(error, self._podherd_retries)
                # Whoever cleared the task has decided. But the provider also passes one whose worker is being evicted.
                elif is_still_running(context["ti"]):
                    ruling = judge.rule(error, retries_used=settings.infrastructure_retries)
        if ruling is None:
            if error:
                raise error
            return result
        if ruling.error:
            raise ruling.error from error
        if not (ruling.retry and judge.verdict):
            return result
        self._podherd_retries = ruling.retry
        judge.announce_retry(judge.verdict, ruling.retry)
        calls.finish(self, context)
        judge.wait_for_name()
        self.pod = self.remote_pod = self.pod_request_obj = None
        # After a deferral this is a new object, which no `execute` has prepared.
        return self._podherd_start_over() if self._podherd_start_over else self.execute(context)

    @contextmanager
    def _hooked(self, judge: PodJudge) -> Iterator["_OwedCallbacks"]:
        calls = _OwedCallbacks(judge.event)
        # Only a free retry needs the record.
        is_recorded = self.callbacks and judge.settings.infrastructure_retries and not judge.is_observing
        if is_recorded:
            self.callbacks = [*self.callbacks, calls]
        self._podherd_judge = judge
        try:
            yield calls
        finally:
            self._podherd_judge = None
            if is_recorded:
                self.callbacks = [each for each in self.callbacks if each is not calls]


class PodherdKubernetesPodOperator(PodherdPodMixin):
    """A KubernetesPodOperator that takes its result from podherd. It has the same arguments."""


class _OwedCallbacks(KubernetesPodOperatorCallback):  # type: ignore[misc]
    """The provider skips a failed pod's last callbacks. Those that release something are due before the next pod."""

    def __init__(self, event: dict[str, Any]) -> None:
        self._event = event
        self._called: set[str] = set()

    def on_pod_completion(self, **_: Any) -> None:
        self._called.add("on_pod_completion")

    def on_pod_teardown(self, **_: Any) -> None:
        self._called.add("on_pod_teardown")

    def on_pod_cleanup(self, **_: Any) -> None:
        self._called.add("on_pod_cleanup")

    def finish(self, operator: Any, context: Any) -> None:
        if not (pod := operator.remote_pod or operator.pod):
            pod = V1Pod(metadata=V1ObjectMeta(name=self._event.get("name"), namespace=self._event.get("namespace")))
        arguments = {"client": operator.client, "mode": ExecutionMode.SYNC, "context": context, "operator": operator}
        for name in ("on_pod_completion", "on_pod_teardown", "on_pod_cleanup"):
            for callback in [] if name in self._called else operator.callbacks:
                # It may well try to read the pod, which is gone.
                with contained(operator.log, f"run {name} for the lost pod"):
                    getattr(callback, name)(pod=pod, **arguments)
