"""The calls that the scheduler must not wait for. They run on other threads, and leave their news in one inbox."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from queue import SimpleQueue
from typing import Any

from kubernetes.client.rest import ApiException

import podherd
from podherd import v1
from podherd._errors import is_transient
from podherd.airflow import _outcomes, _task_log
from podherd.airflow._ledger import Found, Freed, News, Pod, Stray, Vanished

log = logging.getLogger("airflow.executors.podherd")

_RETRY_DELAY = 1.0


class Errands:
    def __init__(self, client: podherd.Client, inbox: SimpleQueue[News], threads: int) -> None:
        self._client = client
        self._inbox = inbox
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="podherd-errand")
        self._closed = threading.Event()

    def close(self) -> None:
        self._closed.set()
        self._client.close()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def stop_sidecars(self, task: v1.Task, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        self._run(f"stop the sidecars of {task.namespace}/{task.pod_name}", lambda: self._stop(task, deadline))

    def search(self, pod: Pod, read_pod: Callable[[Pod], Any]) -> None:
        self._run(f"look for the pod {pod.namespace}/{pod.name}", lambda: self._search(pod, read_pod))

    def find_strays(self, pods: Iterable[Any]) -> None:
        self._run("look for finished pods that a sidecar holds", lambda: self._find_strays(pods))

    def append_to_log(self, ti: Any, line: str) -> None:
        self._run(f"add to the log of {ti.dag_id}.{ti.task_id}", lambda: _task_log.append(ti, line))

    def _run(self, purpose: str, errand: Callable[[], None]) -> None:
        def attempt() -> None:
            try:
                errand()
            except Exception as error:
                if not self._closed.is_set():
                    log.warning("Could not %s: %s", purpose, error, exc_info=not isinstance(error, podherd.Error))

        self._pool.submit(attempt)

    def _stop(self, task: v1.Task, deadline: float) -> None:
        while True:
            timeout = max(deadline - time.monotonic(), _RETRY_DELAY)
            try:
                for step in self._client.shutdown_sidecar(task.namespace, task.pod_name, uid=task.uid, timeout=timeout):
                    log.info("Pod %s/%s: %s", task.namespace, task.pod_name, step.message)
                break
            except podherd.NotFound:
                break
            except podherd.Error as error:
                if not is_transient(error) or self._closed.wait(_RETRY_DELAY) or time.monotonic() >= deadline:
                    raise
        self._inbox.put(Freed(task.uid))

    def _search(self, pod: Pod, read_pod: Callable[[Pod], Any]) -> None:
        task = self._find(namespace=pod.namespace, pod_name=pod.name)
        labels = _live_labels(pod, read_pod)
        if task and pod.is_same(task.uid, task.labels):
            self._inbox.put(Found(task, labels))
        # A podherd that watches the wrong cluster must not get running tasks failed.
        elif labels is not None:
            log.error("podherd does not know the pod %s/%s. Does it watch this cluster?", pod.namespace, pod.name)
        else:
            self._inbox.put(Vanished(pod))

    def _find_strays(self, pods: Iterable[Any]) -> None:
        for pod in pods:
            task = self._find(namespace=pod.metadata.namespace, pod_name=pod.metadata.name, uid=pod.metadata.uid)
            if task and podherd.has_ended(task) and _outcomes.is_held(task):
                self._inbox.put(Stray(task))

    def _find(self, **name: str) -> v1.Task | None:
        try:
            return self._client.get_task(**name).task
        except podherd.NotFound:
            return None


def _live_labels(pod: Pod, read_pod: Callable[[Pod], Any]) -> dict[str, str] | None:
    """None if the pod is gone."""
    try:
        metadata = read_pod(pod).metadata
    except ApiException as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return None
        raise
    labels = metadata.labels or {}
    return labels if pod.is_same(metadata.uid, labels) else None
