"""The provider's pod manager, with podherd's stream in place of its polling."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from airflow.providers.cncf.kubernetes.utils.pod_manager import PodLaunchFailedException, PodManager
from kubernetes.client.rest import ApiException

from podherd import v1
from podherd.airflow._start import Timeouts
from podherd.airflow._watched_pod import WatchedPod


def was_cut_short(verdict: v1.Task | None) -> bool:
    """Whether the pod ended other than by its main container's own exit, so that there is nothing more to wait for."""
    has_own_exit = verdict and verdict.started and verdict.state in (v1.TASK_STATE_SUCCEEDED, v1.TASK_STATE_FAILED)
    return verdict is not None and not has_own_exit


class PodherdPodManager(PodManager):  # type: ignore[misc]
    def __init__(self, watch: Callable[[Any], WatchedPod], ignores_other_containers: bool, **others: Any) -> None:
        super().__init__(**others)
        self._watch_pod = watch
        self._ignores_other_containers = ignores_other_containers

    async def await_pod_start(
        self, pod: Any, schedule_timeout: int = 120, startup_timeout: int = 120, check_interval: int = 1
    ) -> None:
        watched = self._watch_pod(pod)
        if left := await watched.wait_for_start(Timeouts(schedule_timeout, startup_timeout)):
            await super().await_pod_start(pod, left.schedule, left.startup, check_interval)
        verdict = watched.verdict
        # A container that failed by itself has a log, which the operator goes on to copy.
        if verdict and not verdict.started and not (verdict.state == v1.TASK_STATE_FAILED and verdict.reason_container):
            raise PodLaunchFailedException("The pod ended before it had started")

    def await_container_completion(self, pod: Any, container_name: str, polling_time: float = 1) -> None:
        if not self._watch_pod(pod).wait_for_verdict():
            super().await_container_completion(pod, container_name, polling_time)

    def await_pod_completion(self, pod: Any, *args: Any, **kwargs: Any) -> Any:
        """The operator calls this once it has read the XCom. None if the pod is gone."""
        watched = self._watch_pod(pod)
        verdict = watched.wait_for_verdict()
        if verdict is None:
            return super().await_pod_completion(pod, *args, **kwargs)
        try:
            if was_cut_short(verdict):
                return self.read_pod(pod)
            watched.stop_sidecars()
            if self._ignores_other_containers and not watched.has_fallen_back:
                return self.read_pod(pod)
            return super().await_pod_completion(pod, *args, **kwargs)
        except ApiException as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            watched.is_gone = True
            return None
