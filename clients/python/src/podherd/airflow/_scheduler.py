"""The provider's pod scheduler, fed by podherd."""

import time
import uuid
from functools import partial
from queue import SimpleQueue
from typing import Any

from airflow.exceptions import AirflowException
from airflow.providers.cncf.kubernetes.executors.kubernetes_executor_types import (
    ADOPTED,
    ALL_NAMESPACES,
    FailureDetails,
    KubernetesJob,
    KubernetesResults,
)
from airflow.providers.cncf.kubernetes.executors.kubernetes_executor_utils import AirflowKubernetesScheduler
from airflow.utils.state import TaskInstanceState
from kubernetes.client import V1EnvVar

from podherd import is_failure, v1
from podherd.airflow import _database
from podherd.airflow._errands import Errands
from podherd.airflow._fallback import Fallback
from podherd.airflow._ledger import (
    LAUNCH_LABEL,
    Action,
    CleanUp,
    CleanUpUnjudged,
    Ledger,
    News,
    Pod,
    ProviderResult,
    Recorded,
    Release,
    Report,
    Search,
    StopSidecars,
)
from podherd.airflow._plugin import MAY_RETRY_VARIABLE
from podherd.airflow._settings import Settings
from podherd.airflow._watcher import Watcher


class PodherdScheduler(AirflowKubernetesScheduler):
    """Other threads only fill the inbox. Every decision is made in `sync`, on the scheduler's own."""

    def __init__(self, settings: Settings, *, kube_config: Any, scheduler_job_id: str, **others: Any) -> None:
        self.settings = settings
        self._client = settings.client()
        self._inbox: SimpleQueue[News] = SimpleQueue()
        self._built: dict[Any, Pod] = {}
        # By pod name: those of the failures that are on their way to the executor.
        self.verdicts: dict[tuple[str, str], v1.Task] = {}
        self._fallback = Fallback(settings.fallback_after, super()._make_kube_watcher)
        fatal_reasons = kube_config.worker_pod_pending_fatal_container_state_reasons
        self.ledger = Ledger(scheduler_job_id, fatal_reasons, settings.sidecar_timeout)
        # A thread for every slot, so that no sidecar waits for another's.
        self.errands = Errands(self._client, self._inbox, threads=kube_config.parallelism + 8)
        super().__init__(kube_config=kube_config, scheduler_job_id=scheduler_job_id, **others)

    def _make_kube_watcher(self, namespace: str) -> Any:
        namespaces = [] if namespace == ALL_NAMESPACES else [namespace.strip()]
        open_watch = partial(self._client.watch, namespaces=namespaces, label_selector=self.ledger.selector)
        watcher = Watcher(open_watch, self._inbox)
        watcher.start()
        return watcher

    def _build_pod_request(self, next_job: KubernetesJob) -> Any:
        request: Any = super()._build_pod_request(next_job)
        mark = request.metadata.labels[LAUNCH_LABEL] = uuid.uuid4().hex
        self._built[next_job.key] = Pod(next_job.key, request.metadata.namespace, request.metadata.name, mark)
        allowed = self.settings.infrastructure_retries
        if allowed and _database.may_retry(next_job.key, allowed):
            worker = request.spec.containers[0]
            worker.env = [*(worker.env or []), V1EnvVar(name=MAY_RETRY_VARIABLE, value="true")]
        return request

    def run_next(self, next_job: KubernetesJob) -> None:
        self._built.clear()
        super().run_next(next_job)
        self.ledger.track(self._built[next_job.key], time.monotonic())

    def run_next_batch(self, next_jobs: list[KubernetesJob]) -> list[tuple[KubernetesJob, Exception | None]]:
        self._built.clear()
        results = super().run_next_batch(next_jobs)
        for job, error in results:
            if error is None:
                self.ledger.track(self._built[job.key], time.monotonic())
        return results

    def sync(self) -> None:
        watchers: dict[str, Any] = self.kube_watchers
        for namespace, watcher in watchers.items():
            if watcher.error:
                raise AirflowException(f"Can't watch {namespace} through podherd: {watcher.error}") from watcher.error
        now = time.monotonic()
        self._fallback.follow({namespace: watcher.outage for namespace, watcher in watchers.items()}, now)
        if self._fallback.is_time_to_ask_database(now):
            for key in _database.no_longer_running(self.ledger.keys()):
                self._inbox.put(Recorded(key))
        while not self.watcher_queue.empty():
            seen = self.watcher_queue.get()
            self._inbox.put(ProviderResult(seen.namespace, seen.pod_name, seen.state, seen.failure_details))
            self.watcher_queue.task_done()

        for _ in range(self._inbox.qsize()):
            for action in self.ledger.hear(self._inbox.get(), now):
                self._act(action)
        for action in self.ledger.tick(now):
            self._act(action)

    def terminate(self) -> None:
        self._fallback.close()
        self.errands.close()
        super().terminate()

    def _act(self, action: Action) -> None:
        match action:
            case Report(pod, failure, verdict):
                if verdict:
                    self.verdicts[pod.namespace, pod.name] = verdict
                self._queue(pod, TaskInstanceState.FAILED if failure else None, failure)
            case Release(pod):
                self._queue(pod, ADOPTED, None)
            case CleanUp(task):
                self._clean_up(task.namespace, task.pod_name, is_failure(task))
            case CleanUpUnjudged(result):
                self._clean_up(result.namespace, result.name, has_failed=result.state is not None)
            case StopSidecars(task):
                self.errands.stop_sidecars(task, self.settings.sidecar_timeout)
            case Search(pod) if not self._fallback.is_down:
                self.errands.search(pod, self._read_pod)

    def _queue(self, pod: Pod, state: str | None, failure: FailureDetails | None) -> None:
        self.result_queue.put(KubernetesResults(pod.key, state, pod.name, pod.namespace, "0", failure))

    def _clean_up(self, namespace: str, name: str, has_failed: bool) -> None:
        try:
            if not self.kube_config.delete_worker_pods:
                self.patch_pod_executor_done(pod_name=name, namespace=namespace)
            elif not has_failed or self.kube_config.delete_worker_pods_on_failure:
                self.delete_pod(name, namespace)
        except Exception:
            self.log.exception("Could not clean up the pod %s/%s", namespace, name)

    def _read_pod(self, pod: Pod) -> Any:
        options = {"_request_timeout": 30} | self.kube_config.kube_client_request_args
        return self.kube_client.read_namespaced_pod(pod.name, pod.namespace, **options)
