"""The executor that Airflow loads."""

from collections.abc import Callable
from typing import Any

from airflow.providers.cncf.kubernetes.executors.kubernetes_executor import KubernetesExecutor
from airflow.providers.cncf.kubernetes.pod_generator import PodGenerator
from airflow.providers.common.compat.sdk import Stats

from podherd.airflow import _private
from podherd.airflow._plugin import MAY_RETRY_VARIABLE
from podherd.airflow._settings import Mode, Settings
from podherd.airflow._stock import contained


class PodherdKubernetesExecutor(_private.ExecutorHooks, KubernetesExecutor):
    """The KubernetesExecutor, whole and with its own watcher. podherd's verdicts amend what that reports."""

    # None while it runs as stock.
    _workers: Any = None
    _is_enforcing = _is_adopting = _has_failed_to_start = False

    def start(self) -> None:
        super().start()
        self._has_failed_to_start = True
        with contained(self.log, "start"):
            if Mode.configured(self.conf) is not Mode.OFF and _private.fits_executor():
                # It imports Airflow's models, which are only now known to fit.
                from podherd.airflow._workers import Workers

                settings = Settings.read(self.conf)
                self._workers = Workers(self, settings)
                self._is_enforcing = settings.mode is Mode.ENFORCE
            self._has_failed_to_start = False

    def sync(self) -> None:
        if self._workers:
            with contained(self.log, "follow the workers"):
                self._workers.sync()
        elif self._has_failed_to_start:
            Stats.gauge("podherd.executor.fallback", 1)
        super().sync()

    def end(self) -> None:
        if workers := self._workers:
            self._workers = None
            with contained(self.log, "stop"):
                workers.close()
        super().end()

    def execute_async(self, key: Any, command: Any, queue: str | None = None, executor_config: Any = None) -> None:
        if self._workers:
            with contained(self.log, f"prepare {key} for an infrastructure retry"):
                if self._workers.may_retry(key, executor_config):
                    executor_config = _with_retry_variable(executor_config or {})
        super().execute_async(key=key, command=command, queue=queue, executor_config=executor_config)

    def try_adopt_task_instances(self, tis: Any) -> Any:
        self._is_adopting = True
        try:
            return super().try_adopt_task_instances(tis)
        finally:
            self._is_adopting = False

    def order_pods(self, pods: list[Any]) -> list[Any]:
        """Of a key's pods, adoption takes the first and revocation the last. Both should get the newest."""
        if self._is_enforcing:
            with contained(self.log, "order the pods"):
                return sorted(pods, key=lambda pod: pod.metadata.creationTimestamp, reverse=self._is_adopting)
        return pods

    def take_result(self, result: Any, give: Callable[[Any], None]) -> None:
        conclude = None
        if self._workers:
            with contained(self.log, "judge a worker's pod"):
                result, conclude = self._workers.amend(result)
        if result:
            give(result)
        if conclude:
            with contained(self.log, "record how a worker's pod ended"):
                conclude()


def _with_retry_variable(executor_config: dict[str, Any]) -> dict[str, Any]:
    """By way of a dict, since a model that is made directly holds the client's login, and may not be picklable."""
    pod = PodGenerator.serialize_pod(PodGenerator.from_obj(executor_config)) or {}
    spec = pod.setdefault("spec", {})
    spec["containers"] = spec.get("containers") or [{"name": "base"}]
    spec["containers"][0].setdefault("env", []).append({"name": MAY_RETRY_VARIABLE, "value": "true"})
    return executor_config | {"pod_override": PodGenerator.deserialize_model_dict(pod)}
