"""What a watch remembers and decides. It does no I/O, so the sync and asyncio watches share it.

An item is a task or a Job. A subclass for each knows its calls and its events.
"""

import copy
import logging
import random
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from podherd import v1
from podherd._errors import ConfigurationError, Error, Unauthenticated, Unavailable, is_transient
from podherd._events import Health, Synced, has_ended

log = logging.getLogger("podherd")

# Twice the server's default `tasks.max_retained`.
DEFAULT_REMEMBER = 100_000
_HEARTBEATS_TO_MISS = 3
_FIRST_HEARTBEAT_INTERVAL = 10.0
_MIN_PATIENCE = 1.0
_FIRST_DELAY, _MAX_DELAY = 0.1, 5.0
_CREDENTIALS_GRACE = 60.0

ItemT = TypeVar("ItemT", v1.Task, v1.Job)
EventT = TypeVar("EventT")
WatchRequest = v1.WatchTaskStatesRequest | v1.WatchJobStatesRequest
WatchResponse = v1.WatchTaskStatesResponse | v1.WatchJobStatesResponse
ListRequest = v1.ListTasksRequest | v1.ListJobsRequest


class Silence(Unavailable):
    """The connection may be dead without having been closed."""


class Verdicts:
    """The endings already reported, for as long as a server may send them again.

    That is while the pod or Job exists, and then while the server retains it.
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


class Backoff:
    """Delays that grow with each failure."""

    def __init__(self) -> None:
        self._delay = _FIRST_DELAY

    def next_delay(self) -> float:
        delay, self._delay = self._delay, min(self._delay * 2, _MAX_DELAY)
        return random.uniform(delay / 2, delay)


class Tracker(ABC, Generic[ItemT, EventT]):
    # The names of the RPCs.
    watch_call: ClassVar[str]
    get_call: ClassVar[str]
    list_call: ClassVar[str]

    _updated: Callable[[ItemT], EventT]
    _ended: Callable[[ItemT], EventT]
    _amended: Callable[[ItemT], EventT]
    _removed: Callable[[ItemT], EventT]

    def __init__(self, request: WatchRequest, unfinished: Iterable[ItemT], remember: int) -> None:
        if remember < 1:
            raise ValueError("remember must be at least 1")
        self._request = request
        self._request.allow_batches = True
        self._open: dict[str, ItemT] = {item.uid: item for item in unfinished}
        self._verdicts = Verdicts(remember)
        # What the current snapshot has yet to show. A dict keeps the order of the look-ups.
        self._unseen_open = dict.fromkeys(self._open)
        self._unseen_ended: set[str] = set()
        self._has_snapshot = False
        self._owes_synced = False
        self._resumes_quietly = False
        self._lookups_are_due = False
        # Why the watch is not live. It is empty while it is.
        self.problem = ""
        self._was_accepted = False
        self._refused_since: float | None = None
        self._has_heard = False
        self._has_heartbeat = False
        self._backoff = Backoff()
        self._heartbeat_interval = _FIRST_HEARTBEAT_INTERVAL

    @property
    def patience(self) -> float:
        """How long to wait for a message before the connection counts as dead."""
        return max(_HEARTBEATS_TO_MISS * self._heartbeat_interval, _MIN_PATIENCE)

    def connecting(self) -> WatchRequest:
        self._has_heard = self._has_heartbeat = self._has_snapshot = False
        return self._request

    @property
    def is_past_snapshot(self) -> bool:
        return self._has_snapshot or self._resumes_quietly

    def interrupted(self) -> None:
        """The client itself hung up, so resuming is no news."""
        self._resumes_quietly = self.is_past_snapshot

    def fell_silent(self) -> Error:
        # A server that answers but is never heard to beat may have a longer interval than was assumed.
        if self._has_heard and not self._has_heartbeat:
            self._heartbeat_interval *= 2
        return Silence("podherd's heartbeats stopped")

    def disconnected(self, error: Error | ConfigurationError, now: float) -> list[Health]:
        """Raises the error if calling again can't help."""
        self._resumes_quietly = False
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
        return self._health(str(error))

    def next_delay(self) -> float:
        return self._backoff.next_delay()

    def received(self, message: WatchResponse) -> Sequence[EventT | Health]:
        """All of the events have to be passed on before the next connection, which resumes after the last."""
        self._has_heard = self._was_accepted = True
        self._refused_since = None
        self._request.resume_token = message.resume_token
        match message.WhichOneof("event"):
            case "task" | "job":
                return self._observe(self.item_of(message))
            case "batch":
                return [event for item in self.items_of(message.batch) for event in self._observe(_detached(item))]
            case "removed":
                return self._remove(message.removed.uid)
            case "reset":
                log.info("the watch starts again from a snapshot: %s", message.reset.reason)
                self._has_snapshot = self._resumes_quietly = False
                self._unseen_open = dict.fromkeys(self._open)
                self._unseen_ended = self._verdicts.present()
            case "synced":
                self._has_snapshot = self._lookups_are_due = True
                self._owes_synced |= not self._resumes_quietly
                while self._unseen_ended:
                    self._verdicts.mark_gone(self._unseen_ended.pop())
            case "heartbeat":
                # Not at `synced`: a server that fails right after each snapshot must be backed off from.
                self._backoff = Backoff()
                self._has_heartbeat = self._lookups_are_due = True
                self._heartbeat_interval = message.heartbeat.interval.ToTimedelta().total_seconds()
                return self._health(_problem_of(message.heartbeat))
        return []

    def next_lookup(self) -> ItemT | None:
        """An unfinished item that the snapshot lacked. Answer with `found`, `lost` or `lookup_failed`."""
        is_due = self._has_snapshot and self._lookups_are_due
        return self._open[next(iter(self._unseen_open))] if is_due and self._unseen_open else None

    @abstractmethod
    def lookup(self, item: ItemT) -> v1.GetTaskRequest | v1.GetJobRequest:
        """With a name beside the UID, podherd asks the API server before it answers NOT_FOUND."""

    def selector_check(self, found: ItemT) -> ListRequest | None:
        """A list that tells an item that left the selector from one that the server had not seen yet."""
        if has_ended(found) or not self._request.label_selector:
            return None
        request = self._listing(found)
        request.cluster, request.label_selector = self._request.cluster, self._request.label_selector
        return request

    @abstractmethod
    def item_of(self, response: Any) -> ItemT:
        """Of a response to `watch_call` or `get_call`."""

    @abstractmethod
    def items_of(self, page: Any) -> Iterable[ItemT]:
        """Of a response to `list_call`, or of a batch."""

    def found(self, item: ItemT, is_selected: bool) -> list[EventT]:
        return self._observe(item) if is_selected else self._remove(item.uid)

    def lost(self, last_seen: ItemT) -> list[EventT]:
        item = copy.deepcopy(last_seen)
        item.state, item.fault, item.stuck = v1.TASK_STATE_LOST, v1.FAULT_UNKNOWN, False
        item.history.add(state=item.state).time.GetCurrentTime()
        self._explain_loss(item)
        return self._observe(item)

    def lookup_failed(self, item: ItemT, error: Error) -> None:
        """Tries again at the next heartbeat, and that item last, so that it holds up nothing else."""
        if not is_transient(error):
            raise error
        log.warning("can't yet tell what became of %s: %s", self._describe(item), error)
        self._lookups_are_due = False
        self._unseen_open[item.uid] = self._unseen_open.pop(item.uid)

    def caught_up(self) -> list[Synced]:
        """`Synced`, once the look-ups are done too."""
        if not (self._owes_synced and self._has_snapshot) or self._unseen_open:
            return []
        self._owes_synced = False
        return [Synced()]

    @abstractmethod
    def _listing(self, item: ItemT) -> ListRequest:
        """A short list that has the item."""

    @abstractmethod
    def _explain_loss(self, item: ItemT) -> None:
        """Sets the reason and the message, and marks the item as deleted."""

    @abstractmethod
    def _is_deleted(self, item: ItemT) -> bool: ...

    @abstractmethod
    def _describe(self, item: ItemT) -> str: ...

    def _observe(self, item: ItemT) -> list[EventT]:
        uid = item.uid
        self._unseen_open.pop(uid, None)
        self._unseen_ended.discard(uid)
        verdict = self._verdicts.get(uid)
        if verdict is None and not has_ended(item):
            # After a reset, the new server can be behind the old one.
            if uid in self._open and item.state < self._open[uid].state:
                return []
            self._open[uid] = item
            return [self._updated(item)]

        self._open.pop(uid, None)
        self._verdicts.add(uid, verdict or item.state)
        if self._is_deleted(item):
            self._verdicts.mark_gone(uid)
        if verdict is None:
            return [self._ended(item)]
        return [self._amended(item)] if item.state == verdict else []

    def _remove(self, uid: str) -> list[EventT]:
        self._unseen_open.pop(uid, None)
        self._verdicts.mark_gone(uid)
        return [self._removed(self._open.pop(uid))] if uid in self._open else []

    def _health(self, problem: str) -> list[Health]:
        was_live, live = not self.problem, not problem
        self.problem = problem
        if live == was_live:
            return []
        if live:
            log.info("the watch is live again")
            return [Health(live=True)]
        log.warning("the watch is not live, and keeps trying: %s", problem)
        return [Health(live=False, problem=problem)]


def _detached(item: ItemT) -> ItemT:
    """A copy. Whoever kept the item itself would keep its whole batch in memory."""
    alone = type(item)()
    alone.CopyFrom(item)
    return alone


def _problem_of(heartbeat: v1.Heartbeat) -> str:
    if heartbeat.live:
        return ""
    if heartbeat.HasField("store_down_since"):
        return f"podherd's database is down, since {heartbeat.store_down_since.ToJsonString()}"
    since = f", since {heartbeat.stale_since.ToJsonString()}" if heartbeat.HasField("stale_since") else ""
    return f"podherd's watch on the API server is down{since}"
