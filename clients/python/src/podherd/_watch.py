"""The blocking watch: it moves messages between gRPC and a `Tracker`."""

import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic

import grpc
from typing_extensions import Self

from podherd import _fork, v1
from podherd._endpoint import Channels
from podherd._errors import ConfigurationError, Error, NotFound, Unavailable, translated
from podherd._events import Event, Health, JobEvent, Synced
from podherd._tracker import EventT, Tracker, WatchResponse
from podherd.v1.service_pb2_grpc import PodLifecycleServiceStub

_GUARD_TICK = 0.25


class BaseWatch(Generic[EventT]):
    """An iterator of events, which ends only when it is closed."""

    def __init__(self, channels: Channels[grpc.Channel], tracker: Tracker[Any, EventT], timeout: float | None) -> None:
        self._pid = os.getpid()
        self._closed = threading.Event()
        # The follower has no reference back, so dropping the watch also ends its stream.
        self._events = _Follower(channels, tracker, timeout, self._closed).events()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> EventT | Synced | Health:
        if self._closed.is_set():
            raise StopIteration
        _fork.require_process(self._pid)
        return next(self._events)

    def close(self) -> None:
        if self._pid == os.getpid():
            self._closed.set()


class Watch(BaseWatch[Event]):
    """The events of tasks, until it is closed. `close` may be called from any thread."""


class JobWatch(BaseWatch[JobEvent]):
    """The events of Jobs, until it is closed. `close` may be called from any thread."""


@contextmanager
def closing_after(watch: BaseWatch[Any], timeout: float | None) -> Iterator[None]:
    """Closes the watch when the block ends or the time is up."""
    timer = threading.Timer(threading.TIMEOUT_MAX if timeout is None else timeout, watch.close)
    timer.daemon = True
    with watch:
        timer.start()
        try:
            yield
        finally:
            timer.cancel()


class _Follower(Generic[EventT]):
    def __init__(
        self,
        channels: Channels[grpc.Channel],
        tracker: Tracker[Any, EventT],
        timeout: float | None,
        closed: threading.Event,
    ) -> None:
        self._channels = channels
        self._tracker = tracker
        self._timeout = timeout
        self._closed = closed

    def events(self) -> Iterator[EventT | Synced | Health]:
        deadline = math.inf
        while not self._closed.is_set():
            try:
                with _Connection(self._channels, self._tracker, self._closed, deadline) as connection:
                    yield from self._follow(connection)
            except _Interrupted:
                self._tracker.interrupted()
                # Or frequent forks would hide that the server is silent.
                deadline = connection.deadline
                continue
            except (Error, ConfigurationError) as error:
                if not self._closed.is_set():
                    yield from self._tracker.disconnected(error, time.monotonic())
            deadline = math.inf
            self._closed.wait(self._tracker.next_delay())

    def _follow(self, connection: "_Connection") -> Iterator[EventT | Synced | Health]:
        tracker = self._tracker
        watch = getattr(connection.stub, tracker.watch_call)
        with _fork.lock:
            messages = _fork.owned(watch(tracker.connecting(), metadata=self._channels.endpoint.metadata()))
        while True:
            yield from tracker.received(connection.read(messages))
            while item := tracker.next_lookup():
                yield from self._look_up(connection.stub, item)
            yield from tracker.caught_up()

    def _look_up(self, stub: PodLifecycleServiceStub, item: v1.Task | v1.Job) -> list[EventT]:
        tracker, metadata = self._tracker, self._channels.endpoint.metadata()
        get, get_page = getattr(stub, tracker.get_call), getattr(stub, tracker.list_call)
        try:
            with _fork.calling(), translated():
                found = tracker.item_of(get(tracker.lookup(item), self._timeout, metadata))
                is_selected, request = True, tracker.selector_check(found)
                while request:
                    page = get_page(request, self._timeout, metadata)
                    is_selected = any(other.uid == found.uid for other in tracker.items_of(page))
                    if is_selected or not page.next_page_token:
                        break
                    request.page_token = page.next_page_token
        except NotFound:
            return tracker.lost(item)
        except Error as error:
            tracker.lookup_failed(item, error)
            return []
        return tracker.found(found, is_selected)


class _Interrupted(Exception):
    """The process forked. That is no outage."""


class _Connection:
    """A channel, and a thread that closes it: gRPC has no other way to give up on one blocking read."""

    def __init__(
        self, channels: Channels[grpc.Channel], tracker: Tracker[Any, Any], closed: threading.Event, deadline: float
    ) -> None:
        self._tracker = tracker
        self._closed = closed
        self.deadline = deadline
        self._is_over = self._was_interrupted = False
        self._reader = threading.get_ident()
        with _fork.lock:
            self._channel = channels.open()
            self.stub = PodLifecycleServiceStub(self._channel)
            _fork.interrupts.add(self._interrupt)

    def __enter__(self) -> Self:
        threading.Thread(target=self._guard, name="podherd-watch-guard", daemon=True).start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        was_cut, self._is_over = self._is_over, True
        # A closed channel cancels its calls, and refuses new ones with a ValueError.
        if was_cut and isinstance(error, Error | ValueError):
            raise _Interrupted if self._was_interrupted else self._tracker.fell_silent() from None

    def read(self, messages: Iterator[WatchResponse]) -> WatchResponse:
        """Only the time spent in here counts, so a slow consumer is not taken for a dead server."""
        self._reader = threading.get_ident()
        self.deadline = min(self.deadline, time.monotonic() + self._tracker.patience)
        with translated():
            message = next(messages, None)
        self.deadline = math.inf
        if message is None:
            raise Unavailable("the stream ended")
        return message

    def _guard(self) -> None:
        while not self._closed.wait(_GUARD_TICK) and not self._is_over and time.monotonic() < self.deadline:
            pass
        self._close()

    def _interrupt(self) -> None:
        # A snapshot begins anew with each connection, so a reader that forks for each event would never finish it.
        if self._reader != threading.get_ident() or self._tracker.is_past_snapshot:
            self._was_interrupted = time.monotonic() < self.deadline
            self._close()

    def _close(self) -> None:
        self._is_over = True
        with _fork.lock:
            self._channel.close()
            _fork.interrupts.discard(self._interrupt)
