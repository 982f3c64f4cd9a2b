"""What to do about the worker pods whose endings the provider's watcher does not report. It does no I/O.

Those are pods that other containers keep running, and pods that end with no final phase, as one that is deleted
while it is pending.
"""

from collections.abc import Callable
from dataclasses import dataclass

from podherd import Amended, Ended, Event, Removed, Updated, is_failure, v1
from podherd.airflow import _outcomes
from podherd.airflow._private import WORKER_LABEL
from podherd.airflow._settings import Settings
from podherd.airflow._sidecars import Attempt, Obstacle

# How long after a failed attempt on a pod's sidecars the next is made. It doubles each time.
FIRST_BACKOFF = 5.0


@dataclass(frozen=True)
class StopSidecars:
    task: v1.Task
    settings: Settings
    is_flush_over: bool


@dataclass(frozen=True)
class Report:
    """Give the verdict as the pod's result, which has the pod cleaned up."""

    task: v1.Task


@dataclass(frozen=True)
class Release:
    """Free the task's slot, and leave its pod to end by itself."""

    task: v1.Task


Action = StopSidecars | Report | Release


@dataclass
class _Held:
    task: v1.Task
    settings: Settings
    # When its helpers had ended.
    since: float
    # What the last attempt was made on: the containers that ran, and whether their time to flush was over.
    tried_with: tuple[list[str], bool] | None = None
    # When the attempt began that is under way.
    trying_since: float | None = None
    retry_at: float | None = None
    backoff: float = FIRST_BACKOFF
    # When podherd set out to stop all that still ran.
    stopping_since: float | None = None
    is_released: bool = False


class Ledger:
    def __init__(self, worker: str, settings_of: Callable[[v1.Task], Settings | None]) -> None:
        """`settings_of` gives None for a task that has opted out."""
        self._worker = worker
        self._settings_of = settings_of
        # Both by UID.
        self._unfinished: dict[str, v1.Task] = {}
        self._held: dict[str, _Held] = {}

    def hear(self, event: Event, now: float) -> list[Action]:
        match event:
            case Updated(task):
                self._unfinished[task.uid] = task
            case Removed(task):
                self._unfinished.pop(task.uid, None)
            case Ended(task) | Amended(task):
                # podherd also remembers pods that are long gone, and whose keys are in use again.
                was_running = self._unfinished.pop(task.uid, None) is not None
                if _outcomes.lingering(task):
                    self._hold(task, now)
                elif not self._held.pop(task.uid, None) and was_running and self._is_ours(task):
                    return [Report(task)] if _outcomes.is_verdict(task) and is_failure(task) else []
        return []

    def attempted(self, uid: str, attempt: Attempt, now: float) -> None:
        if not (held := self._held.get(uid)):
            return
        # The pod is gone, or its sidecars end by themselves.
        if not attempt.planned and not attempt.obstacle:
            del self._held[uid]
        running = {each.name for each in _outcomes.lingering(held.task)}
        is_stopping_all = running <= set(attempt.planned) and attempt.obstacle is not Obstacle.UNFLUSHED_DATA
        if is_stopping_all and held.stopping_since is None:
            held.stopping_since = held.trying_since
        held.trying_since = None
        if attempt.obstacle is Obstacle.FAILURE:
            held.retry_at = now + held.backoff
            held.backoff *= 2

    def tick(self, now: float) -> list[Action]:
        return [action for held in list(self._held.values()) for action in self._due(held, now)]

    def has_successor(self, task: v1.Task) -> bool:
        """A launch that is retried and a task that resumes get a new pod under the same key."""
        return any(
            self._is_ours(other) and _identity(other) == _identity(task) and _created(other) > _created(task)
            for other in self._unfinished.values()
        )

    def _hold(self, task: v1.Task, now: float) -> None:
        if held := self._held.get(task.uid):
            if _outcomes.has_working_helper(held.task):
                held.since = now
            held.task = task
        elif "dag_id" in task.attributes and (settings := self._settings_of(task)):
            self._held[task.uid] = _Held(task, settings, since=now)

    def _due(self, held: _Held, now: float) -> list[Action]:
        task, settings = held.task, held.settings
        if _outcomes.has_working_helper(task) or held.trying_since is not None:
            return []
        # Only the scheduler that waits for a pod gives its result. Any stops its sidecars, since that one may be dead.
        if self._is_ours(task) and held.stopping_since is not None:
            if now >= held.stopping_since + settings.sidecar_timeout:
                del self._held[task.uid]
                return [Report(task)]
        elif self._is_ours(task) and not held.is_released and now >= held.since + settings.sidecar_timeout:
            held.is_released = True
            return [Release(task)]

        is_flush_over = now >= held.since + settings.flush_timeout
        situation = ([each.name for each in _outcomes.lingering(task)], is_flush_over)
        if situation == held.tried_with and (held.retry_at is None or now < held.retry_at):
            return []
        held.tried_with = situation
        held.trying_since = now
        held.retry_at = None
        return [StopSidecars(task, settings, is_flush_over)]

    def _is_ours(self, task: v1.Task) -> bool:
        return task.labels.get(WORKER_LABEL) == self._worker


def _created(task: v1.Task) -> int:
    return task.history[0].time.ToSeconds() if task.history else 0


def _identity(task: v1.Task) -> tuple[str, str]:
    return task.key, task.attributes.get("task_instance_id", "")
