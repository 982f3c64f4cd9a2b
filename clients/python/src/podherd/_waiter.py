"""What `wait_for` and `wait_for_job` decide. It does no I/O, so the blocking and asyncio clients share it.

A wait first looks its task or Job up. The look-up checks a name with the API server and reaches into the history,
where a watch's snapshot may hold only an earlier namesake, or nothing. A watch then follows what was found.
"""

import logging
import math
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic

from podherd import _warnings, v1
from podherd._errors import DeadlineExceeded, Error, NotFound, is_transient
from podherd._events import Ended, JobEnded, JobUpdated, Missing, Synced, Updated, has_ended
from podherd._job_tracker import JobTracker
from podherd._task_tracker import TaskTracker
from podherd._tracker import DEFAULT_REMEMBER, Backoff, ItemT, Tracker

log = logging.getLogger("podherd")

# How long a new pod or Job may take to reach podherd's cache, where the API server can't be asked for it by name.
ARRIVAL_GRACE = 2.0


class Waiter(ABC, Generic[ItemT]):
    """Waits for the one task or Job that the look-up gives."""

    # The name of the RPC that takes `request`.
    get_call: ClassVar[str]

    def __init__(self, request: v1.GetTaskRequest | v1.GetJobRequest, subject: str, timeout: float | None) -> None:
        self.request = request
        self._subject = f"{subject} in {request.namespace}" if request.namespace else subject
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._backoff = Backoff()
        self._absent_since: float | None = None
        self._lookup_error: Error | None = None
        self._item: ItemT | None = None
        self._tracker: Tracker[ItemT, Any] | None = None

    def time_left(self, at_most: float | None = None) -> float | None:
        left = max(min(self._deadline - time.monotonic(), math.inf if at_most is None else at_most), 0)
        return None if left == math.inf else left

    def found(self, response: Any) -> ItemT | None:
        """Takes the look-up's answer. Gives the verdict, unless that needs a watch."""
        self._item = self._item_of(response)
        if response.gaps:
            log.warning(
                "%s may be an earlier run: it was gone before podherd missed changes, until %s; a uid names one run",
                self._subject,
                response.gaps[-1].end.ToJsonString(),
            )
        return self._item if has_ended(self._item) else None

    def delay_after(self, error: Error) -> float | None:
        """The time until the next look-up, or None to go on to the watch. Raises if the wait is over."""
        if not (is_transient(error) or (isinstance(error, NotFound) and self._may_yet_arrive())):
            raise error
        left = self._deadline - time.monotonic()
        if left <= 0:
            # The wait's own deadline cut the last call short, which says less than an earlier error.
            if not isinstance(error, DeadlineExceeded):
                self._lookup_error = error
            raise self.timed_out() from error
        if is_transient(error) and not (self._lookup_error and is_transient(self._lookup_error)):
            log.warning("can't yet look up %s, and keeps trying: %s", self._subject, error)
        self._lookup_error = error
        return min(self._backoff.next_delay(), left)

    def start_watch(self) -> Tracker[ItemT, Any]:
        """The tracker of the watch whose events go to `verdict`."""
        self._tracker = self._new_tracker()
        return self._tracker

    def verdict(self, event: object) -> ItemT | None:
        if not isinstance(event, Updated | Ended | JobUpdated | JobEnded):
            return None
        item = self._item_of(event)
        if self._item is None or item.uid != self._item.uid:
            return None
        self._item = item
        return item if has_ended(item) else None

    def timed_out(self) -> DeadlineExceeded:
        return DeadlineExceeded(f"{self._subject} was not seen to end in time: {self._why_not()}")

    def _why_not(self) -> str:
        if self._tracker is None:
            return f"its look-up failed with {self._lookup_error}" if self._lookup_error else "podherd did not answer"
        if self._tracker.problem:
            return f"{self._last_news()}, and the watch is not live: {self._tracker.problem}"
        return self._last_news()

    def _last_news(self) -> str:
        if self._item is None:
            return "it has no pod"
        state = v1.TaskState.Name(self._item.state).removeprefix("TASK_STATE_")
        return f"it was last {state} ({self._item.reason})" if self._item.reason else f"it was last {state}"

    def _may_yet_arrive(self) -> bool:
        if self.request.namespace and self._name():
            return False
        if self._absent_since is None:
            self._absent_since = time.monotonic()
        return time.monotonic() - self._absent_since < ARRIVAL_GRACE

    @abstractmethod
    def _name(self) -> str:
        """The name in Kubernetes, if the request has it."""

    @abstractmethod
    def _item_of(self, holder: Any) -> ItemT:
        """Of a response or an event."""

    @abstractmethod
    def _new_tracker(self) -> Tracker[ItemT, Any]: ...


class JobWaiter(Waiter[v1.Job]):
    get_call = "GetJob"
    request: v1.GetJobRequest

    def __init__(self, request: v1.GetJobRequest, timeout: float | None) -> None:
        if not (request.name or request.uid):
            raise ValueError("wait_for_job needs a name or a uid")
        super().__init__(request, f"the Job {request.name or request.uid!r}", timeout)

    def _name(self) -> str:
        return self.request.name

    def _item_of(self, holder: v1.GetJobResponse | JobUpdated | JobEnded) -> v1.Job:
        return holder.job

    def _new_tracker(self) -> JobTracker:
        assert self._item
        job = self._item
        request = v1.WatchJobStatesRequest(cluster=self.request.cluster, namespaces=[job.namespace], names=[job.name])
        return JobTracker(request, [job], DEFAULT_REMEMBER)


class TaskWaiter(Waiter[v1.Task]):
    get_call = "GetTask"
    request: v1.GetTaskRequest

    def __init__(self, request: v1.GetTaskRequest, timeout: float | None) -> None:
        super().__init__(request, f"the task {request.pod_name or request.key or request.uid!r}", timeout)
        self._has_warned = False

    def found(self, response: v1.GetTaskResponse) -> v1.Task | None:
        self._warn_of_job(response.task)
        return super().found(response)

    def _name(self) -> str:
        return self.request.pod_name

    def _item_of(self, holder: v1.GetTaskResponse | Updated | Ended) -> v1.Task:
        return holder.task

    def _new_tracker(self) -> TaskTracker:
        task, asked = self._item, self.request
        request = v1.WatchTaskStatesRequest(
            cluster=asked.cluster,
            namespaces=[task.namespace if task else asked.namespace],
            profiles=[asked.profile] if asked.profile else [],
            keys=[task.key if task else asked.key],
            expected_keys=[] if task else [asked.key],
        )
        return TaskTracker(request, [task] if task and not has_ended(task) else [], DEFAULT_REMEMBER)

    def _warn_of_job(self, task: v1.Task) -> None:
        if task.job_name and not self._has_warned:
            self._has_warned = True
            _warnings.one_try(task)


class KeyWaiter(TaskWaiter):
    """A key can have several pods at once, or none yet. This waits for them all, and gives the newest."""

    def __init__(self, request: v1.GetTaskRequest, timeout: float | None) -> None:
        super().__init__(request, timeout)
        self._seen: set[str] = set()
        self._unfinished: set[str] = set()
        self._is_synced = False

    def found(self, response: v1.GetTaskResponse) -> None:
        self._see(response.task)

    def delay_after(self, error: Error) -> float | None:
        return None if isinstance(error, NotFound) else super().delay_after(error)

    def verdict(self, event: object) -> v1.Task | None:
        match event:
            case Updated(task) | Ended(task):
                self._see(task)
            case Synced():
                self._is_synced = True
            case Missing():
                raise NotFound(f"{self._subject} has no pod", "TASK_NOT_FOUND")
        return self._item if self._is_synced and not self._unfinished else None

    def _see(self, task: v1.Task) -> None:
        self._warn_of_job(task)
        if self._item is None or task.uid == self._item.uid or self._is_newer(task, self._item):
            self._item = task
        self._seen.add(task.uid)
        if has_ended(task):
            self._unfinished.discard(task.uid)
        else:
            self._unfinished.add(task.uid)

    def _is_newer(self, task: v1.Task, newest: v1.Task) -> bool:
        """Creation times have whole seconds. Of a tie, a pod that arrives after the snapshot is the newer."""
        if _created(task) == _created(newest):
            return self._is_synced and task.uid not in self._seen
        return _created(task) > _created(newest)

    def _last_news(self) -> str:
        if self._item and has_ended(self._item) and self._unfinished:
            return "another pod of the key is unfinished"
        return super()._last_news()


def task_waiter(request: v1.GetTaskRequest, timeout: float | None) -> TaskWaiter:
    if not (request.uid or (request.namespace and (request.key or request.pod_name))):
        raise ValueError("wait_for needs a uid, or a namespace with a key or a pod_name")
    return TaskWaiter(request, timeout) if request.uid or request.pod_name else KeyWaiter(request, timeout)


def _created(task: v1.Task) -> int:
    return task.history[0].time.seconds if task.history else 0
