"""What a watch remembers and decides. It does no I/O, so the sync and asyncio watches share it."""

import logging
import random
from collections import OrderedDict
from collections.abc import Iterable

from podherd import v1
from podherd._errors import ConfigurationError, Error, Unauthenticated, Unavailable, is_transient
from podherd._events import Amended, Ended, Event, Health, Missing, Removed, Synced, Updated, has_ended

log = logging.getLogger("podherd")

# Twice the server's default `tasks.max_retained`.
DEFAULT_REMEMBER = 100_000
_HEARTBEATS_TO_MISS = 3
_FIRST_HEARTBEAT_INTERVAL = 10.0
_MIN_PATIENCE = 1.0
_FIRST_DELAY, _MAX_DELAY = 0.1, 5.0
_CREDENTIALS_GRACE = 60.0


class Verdicts:
    """The endings already reported, for as long as a server may send them again.

    That is while the pod exists, and then while it is among the server's retained tasks.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._of_present: dict[str, int] = {}
        self._of_gone: OrderedDict[str, int] = OrderedDict()

    def get(self, uid: str) -> int | None:
        return self._of_present.get(uid) or self._of_gone.get(uid)

    def present(self) -> set[str]:
        return set(self._of_present)

    def add(self, uid: str, state: int) -> None:
        self._of_gone.pop(uid, None)
        self._of_present[uid] = state

    def mark_gone(self, uid: str) -> None:
        if state := self._of_present.pop(uid, None):
            self._of_gone[uid] = state
            if len(self._of_gone) > self._capacity:
                self._of_gone.popitem(last=False)


class Tracker:
    def __init__(self, request: v1.WatchTaskStatesRequest, unfinished: Iterable[v1.Task], remember: int) -> None:
        if remember < 1:
            raise ValueError("remember must be at least 1")
        self._request = request
        self._open = {task.uid: task for task in unfinished}
        if not all(task.uid and task.namespace and task.pod_name for task in self._open.values()):
            raise ValueError("each task in unfinished needs its uid, namespace and pod_name")
        self._expected = set(request.expected_keys)
        self._verdicts = Verdicts(remember)
        # What the current snapshot has yet to show. A dict keeps the order of the look-ups.
        self._unseen_open = dict.fromkeys(self._open)
        self._unseen_ended: set[str] = set()
        self._has_snapshot = False
        self._owes_synced = False
        self._lookups_are_due = False
        self._is_live = True
        self._was_accepted = False
        self._refused_since: float | None = None
        self._has_heard = False
        self._has_heartbeat = False
        self._delay = _FIRST_DELAY
        self._heartbeat_interval = _FIRST_HEARTBEAT_INTERVAL

    @property
    def patience(self) -> float:
        """How long to wait for a message before the connection counts as dead."""
        return max(_HEARTBEATS_TO_MISS * self._heartbeat_interval, _MIN_PATIENCE)

    def connecting(self) -> v1.WatchTaskStatesRequest:
        self._has_heard = self._has_heartbeat = self._has_snapshot = False
        self._request.expected_keys[:] = sorted(self._expected)
        return self._request

    def fell_silent(self) -> Error:
        # A server that answers but is never heard to beat may have a longer interval than was assumed.
        if self._has_heard and not self._has_heartbeat:
            self._heartbeat_interval *= 2
        return Unavailable("podherd's heartbeats stopped")

    def disconnected(self, error: Error | ConfigurationError, now: float) -> list[Event]:
        """Raises the error if calling again can't help."""
        # A stream can outlive its credentials, and their files can be late, or empty while they are replaced.
        if isinstance(error, Unauthenticated | ConfigurationError):
            if self._refused_since is None:
                self._refused_since = now
            if not self._was_accepted or now - self._refused_since >= _CREDENTIALS_GRACE:
                raise error
        elif is_transient(error):
            self._refused_since = None
        else:
            raise error
        return self._health(live=False, problem=str(error))

    def next_delay(self) -> float:
        delay, self._delay = self._delay, min(self._delay * 2, _MAX_DELAY)
        return random.uniform(delay / 2, delay)

    def received(self, message: v1.WatchTaskStatesResponse) -> list[Event]:
        self._has_heard = self._was_accepted = True
        self._refused_since = None
        self._request.resume_token = message.resume_token
        match message.WhichOneof("event"):
            case "task":
                return self._observe(message.task)
            case "removed":
                return self._remove(message.removed.uid)
            case "missing" if message.missing.key in self._expected:
                self._expected.remove(message.missing.key)
                return [Missing(message.missing.key)]
            case "reset":
                log.info("the watch starts again from a snapshot: %s", message.reset.reason)
                self._has_snapshot = False
                self._unseen_open = dict.fromkeys(self._open)
                self._unseen_ended = self._verdicts.present()
            case "synced":
                self._has_snapshot = self._owes_synced = self._lookups_are_due = True
                while self._unseen_ended:
                    self._verdicts.mark_gone(self._unseen_ended.pop())
            case "heartbeat":
                # Not at `synced`: a server that fails right after each snapshot must be backed off from.
                self._delay = _FIRST_DELAY
                self._has_heartbeat = self._lookups_are_due = True
                self._heartbeat_interval = message.heartbeat.interval.ToTimedelta().total_seconds()
                return self._health(message.heartbeat.live, "podherd's watch on the API server is down")
        return []

    def next_lookup(self) -> v1.Task | None:
        """An unfinished task that the snapshot lacked. Answer with `found`, `lost` or `lookup_failed`."""
        is_due = self._has_snapshot and self._lookups_are_due
        return self._open[next(iter(self._unseen_open))] if is_due and self._unseen_open else None

    def lookup(self, task: v1.Task) -> v1.GetTaskRequest:
        """With the pod's name, podherd asks the API server before it answers NOT_FOUND."""
        return v1.GetTaskRequest(
            cluster=self._request.cluster, uid=task.uid, namespace=task.namespace, pod_name=task.pod_name
        )

    def selector_check(self, found: v1.Task) -> v1.ListTasksRequest | None:
        """A list that tells a task that left the selector from one that the server had not seen yet."""
        if has_ended(found) or not self._request.label_selector:
            return None
        return v1.ListTasksRequest(
            cluster=self._request.cluster,
            label_selector=self._request.label_selector,
            namespaces=[found.namespace],
            keys=[found.key],
        )

    def found(self, task: v1.Task, is_selected: bool) -> list[Event]:
        return self._observe(task) if is_selected else self._remove(task.uid)

    def lost(self, last_seen: v1.Task) -> list[Event]:
        task = v1.Task()
        task.CopyFrom(last_seen)
        task.state, task.fault, task.reason = v1.TASK_STATE_LOST, v1.FAULT_UNKNOWN, "PodNotFound"
        task.message = "the pod vanished while the watch was down, and podherd has no record of it"
        task.pod_deleted, task.stuck, task.reason_container = True, False, ""
        task.history.add(state=task.state).time.GetCurrentTime()
        return self._observe(task)

    def lookup_failed(self, task: v1.Task, error: Error) -> None:
        """Tries again at the next heartbeat, and that task last, so that it holds up nothing else."""
        if not is_transient(error):
            raise error
        log.warning("can't yet tell what became of pod %s/%s: %s", task.namespace, task.pod_name, error)
        self._lookups_are_due = False
        self._unseen_open[task.uid] = self._unseen_open.pop(task.uid)

    def caught_up(self) -> list[Event]:
        """`Synced`, once the look-ups are done too."""
        if not (self._owes_synced and self._has_snapshot) or self._unseen_open:
            return []
        self._owes_synced = False
        return [Synced()]

    def _observe(self, task: v1.Task) -> list[Event]:
        uid = task.uid
        self._expected.discard(task.key)
        self._unseen_open.pop(uid, None)
        self._unseen_ended.discard(uid)
        verdict = self._verdicts.get(uid)
        if verdict is None and not has_ended(task):
            # After a reset, the new server can be behind the old one.
            if uid in self._open and task.state < self._open[uid].state:
                return []
            self._open[uid] = task
            return [Updated(task)]

        self._open.pop(uid, None)
        self._verdicts.add(uid, verdict or task.state)
        if task.pod_deleted:
            self._verdicts.mark_gone(uid)
        if verdict is None:
            return [Ended(task)]
        return [Amended(task)] if task.state == verdict else []

    def _remove(self, uid: str) -> list[Event]:
        self._unseen_open.pop(uid, None)
        self._verdicts.mark_gone(uid)
        return [Removed(self._open.pop(uid))] if uid in self._open else []

    def _health(self, live: bool, problem: str) -> list[Event]:
        if live == self._is_live:
            return []
        self._is_live = live
        if live:
            log.info("the watch is live again")
            return [Health(live=True)]
        log.warning("the watch is not live, and keeps trying: %s", problem)
        return [Health(live=False, problem=problem)]
