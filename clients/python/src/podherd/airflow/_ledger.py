"""Which pod speaks for which task instance, and what to do about each piece of news. It does no I/O.

One of Airflow's keys can have several pods: a launch is retried, a deferred task resumes, and podherd
remembers pods that are long gone. Only the key's current pod gives its result, and only once.
"""

from collections.abc import Collection, Container, Hashable, Mapping
from dataclasses import dataclass

from airflow.providers.cncf.kubernetes.executors.kubernetes_executor_types import (
    ADOPTED,
    POD_EXECUTOR_DONE_KEY,
    POD_REVOKED_KEY,
    FailureDetails,
)

from podherd import Amended, Ended, Event, Removed, Updated, has_ended, v1
from podherd.airflow import _outcomes

# Identifies a pod that this executor launched, since the provider discards the UID and names can be reused.
LAUNCH_LABEL = "podherd.dev/launch"
WORKER_LABEL = "airflow-worker"
# A pod that the watch has not shown, or that a helper holds, is looked for this often.
SEARCH_INTERVAL = 30.0


@dataclass(frozen=True)
class Pod:
    key: Hashable
    namespace: str
    name: str
    # Its launch label, or the UID of an adopted pod.
    mark: str

    def is_same(self, uid: str, labels: Mapping[str, str]) -> bool:
        return self.mark in (uid, labels.get(LAUNCH_LABEL))


@dataclass(frozen=True)
class Stray:
    """An ended task that a sidecar holds, and that no living scheduler waits for."""

    task: v1.Task


@dataclass(frozen=True)
class Freed:
    """A task's sidecars have stopped."""

    uid: str


@dataclass(frozen=True)
class Found:
    """What a search turned up. The watch may still not know the task, and so can't be relied on for its ending."""

    task: v1.Task
    # From the API server, since podherd's can date from before an adoption. None if the pod is gone.
    labels: Mapping[str, str] | None


@dataclass(frozen=True)
class Vanished:
    """Neither podherd nor the API server knows the pod."""

    pod: Pod


@dataclass(frozen=True)
class ProviderResult:
    """What the provider's own watcher saw, while it stands in for podherd."""

    namespace: str
    name: str
    state: str | None
    failure: FailureDetails | None


@dataclass(frozen=True)
class Recorded:
    """A worker has recorded its task's outcome, and podherd can't be asked about its pod."""

    key: Hashable


News = Event | Stray | Freed | Found | Vanished | ProviderResult | Recorded


@dataclass(frozen=True)
class Report:
    pod: Pod
    failure: FailureDetails | None
    # Of a failure that podherd has judged.
    verdict: v1.Task | None = None


@dataclass(frozen=True)
class Release:
    """Free the slot and report nothing: the pod is someone else's now, or Airflow has the outcome."""

    pod: Pod


@dataclass(frozen=True)
class CleanUp:
    """Treat the pod as after a result, and report nothing."""

    task: v1.Task


@dataclass(frozen=True)
class CleanUpUnjudged:
    """The same for a pod that podherd has not judged."""

    result: ProviderResult


@dataclass(frozen=True)
class StopSidecars:
    task: v1.Task


@dataclass(frozen=True)
class Search:
    pod: Pod


Action = Report | Release | CleanUp | CleanUpUnjudged | StopSidecars | Search


class Ledger:
    def __init__(self, worker: str, fatal_reasons: Collection[str], sidecar_timeout: float) -> None:
        self.selector = f"{WORKER_LABEL}={worker},{POD_EXECUTOR_DONE_KEY}!=True,!{POD_REVOKED_KEY}"
        self._worker = worker
        self._fatal_reasons = fatal_reasons
        self._sidecar_timeout = sidecar_timeout
        self._by_key: dict[Hashable, Pod] = {}
        self._by_mark: dict[str, Pod] = {}
        self._search_at: dict[Pod, float] = {}
        # By UID, each with the time at which the wait for its sidecars ends.
        self._held: dict[str, tuple[v1.Task, float]] = {}
        # By UID: ended tasks whose helpers still work, for however long that takes.
        self._helped: dict[str, v1.Task] = {}

    def track(self, pod: Pod, now: float) -> None:
        self.forget(pod.key)
        self._by_key[pod.key] = self._by_mark[pod.mark] = pod
        self._search_at[pod] = now + SEARCH_INTERVAL

    def forget(self, key: Hashable) -> None:
        if pod := self._by_key.pop(key, None):
            del self._by_mark[pod.mark]
            self._search_at.pop(pod, None)

    def keep_only(self, keys: Container[Hashable]) -> None:
        for key in [key for key in self._by_key if key not in keys]:
            self.forget(key)

    def current(self, uid: str, labels: Mapping[str, str]) -> Pod | None:
        return self._by_mark.get(uid) or self._by_mark.get(labels.get(LAUNCH_LABEL, ""))

    def keys(self) -> list[Hashable]:
        return list(self._by_key)

    def named(self, namespace: str, name: str) -> Pod | None:
        return next((pod for pod in self._by_key.values() if (pod.namespace, pod.name) == (namespace, name)), None)

    def hear(self, news: News, now: float) -> list[Action]:
        match news:
            case Updated(task) | Ended(task) | Amended(task) | Removed(task):
                if pod := self.current(task.uid, task.labels):
                    self._search_at.pop(pod, None)
                return self._observe(news, task, now)
            case Found(cached, labels) if labels is not None or has_ended(cached):
                task = self._relabelled(cached, labels)
                return self._observe(Amended(task) if has_ended(task) else Updated(task), task, now)
            # No watch shows this pod, so it is left for the next search for strays.
            case Stray(task) if _outcomes.has_working_helper(task, self._fatal_reasons):
                return []
            case Stray(task) if task.state == v1.TASK_STATE_SUCCEEDED:
                return self._finish(task, now)
            # As in stock Airflow, a failed pod is left for whoever adopts its task instance.
            case Stray(task):
                return [StopSidecars(task)]
            case Freed(uid) if uid in self._held:
                return self._conclude(self._held.pop(uid)[0])
            case Vanished(pod) if pod in self._search_at:
                for uid, task in self._helped.items():
                    if pod.is_same(uid, task.labels):
                        return self._conclude(self._helped.pop(uid))
                self.forget(pod.key)
                message = "the pod vanished before podherd saw it"
                return [Report(pod, FailureDetails(pod_reason="PodNotFound", pod_message=message))]
            case Recorded(key) if pod := self._by_key.get(key):
                self.forget(key)
                return [Release(pod)]
            case ProviderResult(namespace, name, state, failure) if pod := self.named(namespace, name):
                self.forget(pod.key)
                if state == ADOPTED:
                    return [Release(pod)]
                return [Report(pod, failure or FailureDetails(pod_reason="Unknown") if state else None)]
            case ProviderResult(state=state) if state != ADOPTED:
                return [CleanUpUnjudged(news)]
        return []

    def tick(self, now: float) -> list[Action]:
        actions: list[Action] = []
        for uid in [uid for uid, (_, deadline) in self._held.items() if deadline <= now]:
            actions += self._conclude(self._held.pop(uid)[0])
        for pod in [pod for pod, due in self._search_at.items() if due <= now]:
            self._search_at[pod] = now + SEARCH_INTERVAL
            actions.append(Search(pod))
        return actions

    def _observe(self, event: Event, task: v1.Task, now: float) -> list[Action]:
        pod = self.current(task.uid, task.labels)
        if isinstance(event, Removed) or not self._is_ours(task.labels):
            self._helped.pop(task.uid, None)
            if pod:
                self.forget(pod.key)
            return [Release(pod)] if pod else []
        if isinstance(event, Updated):
            if pod and (failure := _outcomes.fatal_start(task, self._fatal_reasons)):
                self.forget(pod.key)
                return [Report(pod, failure)]
            return []
        # A pod can be adopted back after this watch has reported its ending.
        is_awaited = pod or task.uid in self._held or task.uid in self._helped
        return self._finish(task, now) if isinstance(event, Ended) or is_awaited else []

    def _relabelled(self, cached: v1.Task, labels: Mapping[str, str] | None) -> v1.Task:
        """Nothing can show that a pod that is gone was taken from us, and its ending must not be lost."""
        task = v1.Task()
        task.CopyFrom(cached)
        if labels is None:
            task.labels[WORKER_LABEL] = self._worker
        else:
            task.labels.clear()
            task.labels.update(labels)
        return task

    def _is_ours(self, labels: Mapping[str, str]) -> bool:
        """The selector again, for tasks that were looked up."""
        return (
            labels.get(WORKER_LABEL) == self._worker
            and labels.get(POD_EXECUTOR_DONE_KEY) != "True"
            and POD_REVOKED_KEY not in labels
        )

    def _finish(self, task: v1.Task, now: float) -> list[Action]:
        """Helpers and then sidecars come first, since the result has the pod deleted under them."""
        if task.uid not in self._held and _outcomes.has_working_helper(task, self._fatal_reasons):
            self._helped[task.uid] = task
            # A watch says nothing of an ended task that leaves its selector, or that a new server lacks.
            if pod := self.current(task.uid, task.labels):
                self._search_at[pod] = now + SEARCH_INTERVAL
            return []
        self._helped.pop(task.uid, None)
        if not _outcomes.is_held(task):
            self._held.pop(task.uid, None)
            return self._conclude(task)
        if task.uid in self._held:
            return []
        self._held[task.uid] = (task, now + self._sidecar_timeout)
        return [StopSidecars(task)]

    def _conclude(self, task: v1.Task) -> list[Action]:
        if pod := self.current(task.uid, task.labels):
            self.forget(pod.key)
            failure = _outcomes.failure(task)
            return [Report(pod, failure, task if failure else None)]
        return [] if task.pod_deleted else [CleanUp(task)]
