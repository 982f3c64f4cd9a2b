"""The asyncio watch: it moves messages between gRPC and a `Tracker`."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import TYPE_CHECKING, cast

import grpc

from podherd import v1
from podherd._endpoint import Channels, Endpoint
from podherd._errors import ConfigurationError, Error, NotFound, Unavailable, translated
from podherd._events import Event
from podherd._tracker import Tracker
from podherd.v1.service_pb2_grpc import PodLifecycleServiceStub

if TYPE_CHECKING:
    from podherd.v1.service_pb2_grpc import PodLifecycleServiceAsyncStub


async def events(
    channels: Channels[grpc.aio.Channel], tracker: Tracker, timeout: float | None
) -> AsyncGenerator[Event, None]:
    while not channels.is_closed:
        try:
            async with channels.open() as channel:
                stub = cast("PodLifecycleServiceAsyncStub", PodLifecycleServiceStub(channel))
                messages = aiter(stub.WatchTaskStates(tracker.connecting(), metadata=channels.endpoint.metadata()))
                while not channels.is_closed:
                    for event in tracker.received(await _read(messages, tracker)):
                        yield event
                    while task := tracker.next_lookup():
                        for event in await _look_up(stub, channels.endpoint, tracker, task, timeout):
                            yield event
                    for event in tracker.caught_up():
                        yield event
        except (Error, ConfigurationError) as error:
            for event in tracker.disconnected(error, time.monotonic()):
                yield event
            await asyncio.sleep(tracker.next_delay())


async def _read(messages: AsyncIterator[v1.WatchTaskStatesResponse], tracker: Tracker) -> v1.WatchTaskStatesResponse:
    try:
        with translated():
            async with asyncio.timeout(tracker.patience):
                return await anext(messages)
    except TimeoutError:
        raise tracker.fell_silent() from None
    except StopAsyncIteration:
        raise Unavailable("the stream ended") from None


async def _look_up(
    stub: "PodLifecycleServiceAsyncStub", endpoint: Endpoint, tracker: Tracker, task: v1.Task, timeout: float | None
) -> list[Event]:
    metadata = endpoint.metadata()
    try:
        with translated():
            found = (await stub.GetTask(tracker.lookup(task), timeout=timeout, metadata=metadata)).task
            is_selected, request = True, tracker.selector_check(found)
            while request:
                page = await stub.ListTasks(request, timeout=timeout, metadata=metadata)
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
