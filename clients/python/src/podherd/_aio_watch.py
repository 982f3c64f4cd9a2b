"""The asyncio watch: it moves messages between gRPC and a `Tracker`."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from contextlib import asynccontextmanager, nullcontext
from typing import Any, TypeVar

import grpc
from async_timeout import timeout as time_limit

from podherd import v1
from podherd._endpoint import Channels, Endpoint
from podherd._errors import ConfigurationError, Error, NotFound, Unavailable, translated
from podherd._events import Health, Synced
from podherd._tracker import EventT, Silence, Tracker, WatchResponse
from podherd.v1.service_pb2_grpc import PodLifecycleServiceStub

T = TypeVar("T")


async def events(
    channels: Channels[grpc.aio.Channel], tracker: Tracker[Any, EventT], timeout: float | None, is_shared: bool
) -> AsyncGenerator[EventT | Synced | Health, None]:
    event: EventT | Synced | Health
    while not channels.is_closed:
        try:
            async with _stream(channels, tracker, is_shared) as (stub, messages):
                while not channels.is_closed:
                    read = _read(messages, tracker)
                    for event in tracker.received(await (_apart(read) if is_shared else read)):
                        if channels.is_closed:
                            return
                        yield event
                    while item := tracker.next_lookup():
                        if channels.is_closed:
                            return
                        lookup = _look_up(stub, channels.endpoint, tracker, item, timeout)
                        for event in await (_apart(lookup) if is_shared else lookup):
                            yield event
                    for event in tracker.caught_up():
                        yield event
        except (Error, ConfigurationError) as error:
            if channels.is_closed:
                return
            for event in tracker.disconnected(error, time.monotonic()):
                yield event
            await asyncio.sleep(tracker.next_delay())


@asynccontextmanager
async def _stream(
    channels: Channels[grpc.aio.Channel], tracker: Tracker[Any, Any], is_shared: bool
) -> AsyncIterator[tuple[PodLifecycleServiceStub, AsyncIterator[WatchResponse]]]:
    async with nullcontext(channels.shared()) if is_shared else channels.open() as channel:
        stub = PodLifecycleServiceStub(channel)
        call = getattr(stub, tracker.watch_call)(tracker.connecting(), metadata=channels.endpoint.metadata())
        try:
            yield stub, aiter(call)
        except Silence:
            channels.replace(channel)
            raise
        finally:
            call.cancel()


async def _apart(call: Coroutine[Any, Any, T]) -> T:
    """Closing a channel raises CancelledError in its calls, which must not pass for the reader's own cancellation."""
    task = asyncio.create_task(call)
    try:
        await asyncio.wait([task])
    finally:
        task.cancel()
    if task.cancelled():
        raise Unavailable("the connection was closed")
    return task.result()


async def _read(messages: AsyncIterator[WatchResponse], tracker: Tracker[Any, Any]) -> WatchResponse:
    try:
        with translated():
            async with time_limit(tracker.patience):
                return await anext(messages)
    except asyncio.TimeoutError:
        raise tracker.fell_silent() from None
    except StopAsyncIteration:
        raise Unavailable("the stream ended") from None


async def _look_up(
    stub: PodLifecycleServiceStub,
    endpoint: Endpoint,
    tracker: Tracker[Any, EventT],
    item: v1.Task | v1.Job,
    timeout: float | None,
) -> list[EventT]:
    metadata = endpoint.metadata()
    get, get_page = getattr(stub, tracker.get_call), getattr(stub, tracker.list_call)
    try:
        with translated():
            found = tracker.item_of(await get(tracker.lookup(item), timeout=timeout, metadata=metadata))
            is_selected, request = True, tracker.selector_check(found)
            while request:
                page = await get_page(request, timeout=timeout, metadata=metadata)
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
