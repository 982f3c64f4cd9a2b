"""Which ending `wait_for` returns."""

from podherd import _warnings, v1
from podherd._errors import DeadlineExceeded, NotFound
from podherd._events import Ended, Event, Missing, Removed, Synced, Updated, has_ended
from podherd._requests import Filters


class Waiter:
    def __init__(self, key: str, namespace: str, profile: str, uid: str | None) -> None:
        self.filters = Filters(keys=[key], namespaces=[namespace], profiles=[profile] if profile else [])
        self._name = f"{key!r} in {namespace}"
        self._uid = uid
        self._tasks: dict[str, v1.Task] = {}
        self._is_synced = False
        self._has_warned = False

    def verdict(self, event: Event) -> v1.Task | None:
        """The newest pod's task, once no pod of the key is unfinished."""
        match event:
            case Updated(task) | Ended(task) if not self._uid or task.uid == self._uid:
                self._tasks[task.uid] = task
                self._warn_of_job(task)
            case Removed(task):
                self._tasks.pop(task.uid, None)
            case Synced():
                self._is_synced = True
            case Missing():
                raise NotFound(f"there is no task with the key {self._name}", "TASK_NOT_FOUND")
        if not (self._is_synced and self._tasks and all(map(has_ended, self._tasks.values()))):
            return None
        # Creation times have whole seconds; of a tie, the one that was seen last is the newer.
        return max(reversed(self._tasks.values()), key=lambda task: task.history[0].time.ToNanoseconds())

    def timed_out(self) -> DeadlineExceeded:
        return DeadlineExceeded(f"the task {self._name} was not seen to end in time")

    def _warn_of_job(self, task: v1.Task) -> None:
        if task.job_name and not self._has_warned:
            self._has_warned = True
            _warnings.one_try(task)
