"""The executor that Airflow loads."""

import time
from functools import partial
from typing import Any

from airflow.providers.cncf.kubernetes.executors import kubernetes_executor_utils
from airflow.providers.cncf.kubernetes.executors.kubernetes_executor import KubernetesExecutor
from airflow.providers.common.compat.sdk import Stats

from podherd import v1
from podherd.airflow import _database
from podherd.airflow._ledger import WORKER_LABEL, Pod
from podherd.airflow._retries import Decision
from podherd.airflow._scheduler import PodherdScheduler
from podherd.airflow._settings import Settings


class PodherdKubernetesExecutor(KubernetesExecutor):
    """Launches pods as the KubernetesExecutor does, and learns from podherd how they end."""

    kube_scheduler: PodherdScheduler
    _is_adopting = False

    def start(self) -> None:
        # The provider has no hook for its scheduler class, but looks the name up in here.
        module: Any = kubernetes_executor_utils
        stock = module.AirflowKubernetesScheduler
        module.AirflowKubernetesScheduler = partial(PodherdScheduler, Settings.read(self.conf))
        try:
            super().start()
        finally:
            module.AirflowKubernetesScheduler = stock

    def execute_async(self, key: Any, *args: Any, **kwargs: Any) -> None:
        # A deferred task resumes under its old key, possibly while its first pod waits for a sidecar.
        self.kube_scheduler.ledger.forget(key)
        super().execute_async(key, *args, **kwargs)

    def sync(self) -> None:
        self.kube_scheduler.ledger.keep_only(self.running)
        super().sync()

    def _change_state(self, results: Any, **others: Any) -> None:
        pod = (results.namespace, results.pod_name)
        # The provider would take a later try's `queued` for this one's, and launch it again.
        if pod in self.kube_scheduler.verdicts and _database.no_longer_running([results.key]):
            self.pod_launch_attempts.pop(results.key, None)
        super()._change_state(results, **others)
        verdict = self.kube_scheduler.verdicts.pop(pod, None)
        # A pod that failed before its task began may just have been launched again.
        if verdict is None or results.key in self.running:
            return
        try:
            self._settle(results.key, verdict)
        except Exception:
            self.log.exception("Could not record why the pod %s/%s failed", results.namespace, results.pod_name)

    def _settle(self, key: Any, verdict: v1.Task) -> None:
        def is_ours(ti: Any) -> bool:
            """A deferred task resumes under its old key, here or with another scheduler."""
            return str(ti.queued_by_job_id) == self.scheduler_job_id and not self.has_task(ti)

        allowed = self.kube_scheduler.settings.infrastructure_retries
        decision, ti, line = _database.settle(key, verdict, allowed, is_ours)
        if decision in (Decision.RETRY, Decision.REFUND):
            self.event_buffer.pop(key, None)
            self.log.warning("%s: %s", key, line)
            Stats.incr("podherd.executor.infrastructure_retries")
        if line:
            # The row is no longer in a session, and names the log's file.
            ti.try_number = key.try_number
            self.kube_scheduler.errands.append_to_log(ti, line)

    def try_adopt_task_instances(self, tis: Any) -> Any:
        self._is_adopting = True
        try:
            return super().try_adopt_task_instances(tis)
        finally:
            self._is_adopting = False

    def _list_pods(self, query_kwargs: dict[str, Any]) -> list[Any]:
        """Of a key's pods, adoption takes the first and revocation the last. Both should get the newest."""
        pods = super()._list_pods(query_kwargs)  # type: ignore[no-untyped-call]
        return sorted(pods, key=lambda pod: pod.metadata.creationTimestamp, reverse=self._is_adopting)

    def adopt_launched_task(self, kube_client: Any, pod: Any, tis_to_flush_by_key: Any) -> None:
        before = set(self.running)
        super().adopt_launched_task(kube_client, pod, tis_to_flush_by_key)
        for key in self.running - before:
            adopted = Pod(key, pod.metadata.namespace, pod.metadata.name, pod.metadata.uid)
            self.kube_scheduler.ledger.track(adopted, time.monotonic())

    def _adopt_completed_pods(self, kube_client: Any) -> None:
        super()._adopt_completed_pods(kube_client)
        # The watch cleans these up. As results they would free the slot of a newer pod with the same key.
        self.completed.clear()
        self.kube_scheduler.errands.find_strays(self._unattended_pods())

    def _unattended_pods(self) -> list[Any]:
        """Running pods that no living scheduler waits for. The provider overlooks those that a sidecar holds."""
        selector = "kubernetes_executor=True"
        if siblings := self._alive_other_scheduler_job_ids():
            selector += f",{WORKER_LABEL} notin ({','.join(map(str, sorted(siblings)))})"
        pods = self._list_pods({"field_selector": "status.phase=Running", "label_selector": selector})
        ledger = self.kube_scheduler.ledger
        return [pod for pod in pods if not ledger.current(pod.metadata.uid, dict(pod.metadata.labels))]
