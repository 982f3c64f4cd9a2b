"""The blocking watch: it moves messages between gRPC and a `Tracker`."""

import math
import threading
import time
from collections.abc import Iterator
from typing import Self

import grpc

from podherd import v1
from podherd._endpoint import Channels
from podherd._errors import ConfigurationError, Error, NotFound, Unavailable, translated
from podherd._events import Event
from podherd._tracker import Tracker
from podherd.v1.service_pb2_grpc import PodLifecycleServiceStub

_GUARD_TICK = 0.25


class Watch:
    """An iterator of events, which ends only when it is closed. `close` may be called from any thread."""

    def __init__(self, channels: Channels[grpc.Channel], tracker: Tracker, timeout: float | None) -> None:
        self._closed = threading.Event()
        # The follower has no reference back, so dropping the watch also ends its stream.
        self._events = _Follower(channels, tracker, timeout, self._closed).events()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        if self._closed.is_set():
            raise StopIteration
        return next(self._events)

    def close(self) -> None:
        self._closed.set()


class _Follower:
    def __init__(
        self, channels: Channels[grpc.Channel], tracker: Tracker, timeout: float | None, closed: threading.Event
    ) -> None:
        self._channels = channels
        self._tracker = tracker
        self._timeout = timeout
        self._closed = closed

    def events(self) -> Iterator[Event]:
        while not self._closed.is_set():
            try:
                with _Connection(self._channels.open(), self._tracker, self._closed) as connection:
                    yield from self._follow(connection)
            except (Error, ConfigurationError) as error:
                if not self._closed.is_set():
                    yield from self._tracker.disconnected(error, time.monotonic())
            self._closed.wait(self._tracker.next_delay())

    def _follow(self, connection: "_Connection") -> Iterator[Event]:
        tracker = self._tracker
        messages = connection.stub.WatchTaskStates(tracker.connecting(), metadata=self._channels.endpoint.metadata())
        while True:
            yield from tracker.received(connection.read(messages))
            while task := tracker.next_lookup():
                yield from self._look_up(connection.stub, task)
            yield from tracker.caught_up()

    def _look_up(self, stub: PodLifecycleServiceStub, task: v1.Task) -> list[Event]:
        tracker, metadata = self._tracker, self._channels.endpoint.metadata()
        try:
            with translated():
                found = stub.GetTask(tracker.lookup(task), self._timeout, metadata).task
                is_selected, request = True, tracker.selector_check(found)
                while request:
                    page = stub.ListTasks(request, self._timeout, metadata)
                    is_selected = any(other.uid == found.uid for other in page.tasks)
                    if is_selected or not page.next_page_token:
                        break
                    request.page_token = page.next_page_token
        except NotFound:
            return tracker.lost(task)
        except Error as error:
            tracker.lookup_failed(task, error)
            return []
        return tracker.found(found, is_selected)


class _Connection:
    """A channel, and a thread that closes it: gRPC has no other way to give up on one blocking read."""

    def __init__(self, channel: grpc.Channel, tracker: Tracker, closed: threading.Event) -> None:
        self.stub = PodLifecycleServiceStub(channel)
        self._channel = channel
        self._tracker = tracker
        self._closed = closed
        self._deadline = math.inf
        self._is_over = False

    def __enter__(self) -> Self:
        threading.Thread(target=self._guard, name="podherd-watch-guard", daemon=True).start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        was_cut, self._is_over = self._is_over, True
        # A closed channel cancels its calls, and refuses new ones with a ValueError.
        if was_cut and isinstance(error, Error | ValueError):
            raise self._tracker.fell_silent() from None

    def read(self, messages: Iterator[v1.WatchTaskStatesResponse]) -> v1.WatchTaskStatesResponse:
        """Only the time spent in here counts, so a slow consumer is not taken for a dead server."""
        self._deadline = time.monotonic() + self._tracker.patience
        with translated():
            message = next(messages, None)
        self._deadline = math.inf
        if message is None:
            raise Unavailable("the stream ended")
        return message

    def _guard(self) -> None:
        while not self._closed.wait(_GUARD_TICK) and not self._is_over and time.monotonic() < self._deadline:
            pass
        self._is_over = True
        self._channel.close()
