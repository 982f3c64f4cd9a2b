"""The asyncio client. Its methods are those of `podherd.Client`."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import TYPE_CHECKING, Self, TypeVar, Unpack, cast

import grpc

from podherd import _aio_watch, v1
from podherd._endpoint import DEFAULT_ADDRESS, Channels, Endpoint, Security
from podherd._errors import translated
from podherd._events import Event
from podherd._requests import (
    DrainOptions,
    Filters,
    ResumeOptions,
    Seconds,
    SidecarOptions,
    TaskName,
    build,
    seconds,
)
from podherd._tracker import DEFAULT_REMEMBER, Tracker
from podherd._waiter import Waiter
from podherd.v1.service_pb2_grpc import PodLifecycleServiceStub

if TYPE_CHECKING:
    from podherd.v1.service_pb2_grpc import PodLifecycleServiceAsyncStub

__all__ = ["Client"]

RequestT = TypeVar("RequestT")
ResponseT = TypeVar("ResponseT")


class Client:
    """A connection to podherd, for one cluster and one event loop."""

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, cluster: str = "", timeout: Seconds = 30, **security: Unpack[Security]
    ) -> None:
        self._cluster = cluster
        self._timeout = seconds(timeout)
        self._channels = Channels(Endpoint(address, **security), grpc.aio.insecure_channel, grpc.aio.secure_channel)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Cancels every call. A watch ends at its next message."""
        for channel in self._channels.close():
            await channel.close(None)

    def watch(
        self,
        *,
        expected_keys: Iterable[str] = (),
        unfinished: Iterable[v1.Task] = (),
        remember: int = DEFAULT_REMEMBER,
        **filters: Unpack[Filters],
    ) -> AsyncGenerator[Event, None]:
        """Every matching task, then `Synced`, then each change. Cancel its task or call `aclose` to end it."""
        self._channels.require_open()
        request = build(v1.WatchTaskStatesRequest, filters, cluster=self._cluster, expected_keys=expected_keys)
        return _aio_watch.events(self._channels, Tracker(request, unfinished, remember), self._timeout)

    async def wait_for(
        self, key: str, *, namespace: str, profile: str = "", uid: str = "", timeout: Seconds | None = None
    ) -> v1.Task:
        """Waits until no pod of the key is unfinished, and returns the newest one's task."""
        waiter = Waiter(key, namespace, profile, uid)
        try:
            async with aclosing(self.watch(expected_keys=[key], **waiter.filters)) as watch:
                async with asyncio.timeout(seconds(timeout)):
                    async for event in watch:
                        if task := waiter.verdict(event):
                            return task
        except TimeoutError:
            pass
        raise waiter.timed_out()

    async def get_task(self, **name: Unpack[TaskName]) -> v1.GetTaskResponse:
        """One task, named by `uid`, `key` or `pod_name`, and its pod's warning Events."""
        return await self._ask(self._stub().GetTask, build(v1.GetTaskRequest, name, cluster=self._cluster))

    async def list_tasks(self, *, page_size: int = 0, **filters: Unpack[Filters]) -> AsyncGenerator[v1.Task, None]:
        """Every matching task, fetched a page at a time."""
        request = build(v1.ListTasksRequest, filters, cluster=self._cluster, page_size=page_size)
        while True:
            page = await self._ask(self._stub().ListTasks, request)
            for task in page.tasks:
                yield task
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def kill_task(
        self, *, grace_period: Seconds | None = None, reason: str = "", **name: Unpack[TaskName]
    ) -> v1.Task:
        """Deletes an unfinished task's pod. Returns once the deletion has begun."""
        request = build(v1.KillTaskRequest, name, cluster=self._cluster, grace_period=grace_period, reason=reason)
        return (await self._ask(self._stub().KillTask, request)).task

    def shutdown_sidecar(
        self, namespace: str, pod_name: str, *, timeout: Seconds | None = None, **options: Unpack[SidecarOptions]
    ) -> AsyncGenerator[v1.ShutdownSidecarResponse, None]:
        """Stops a finished pod's sidecars. `timeout` ends the wait, not the shutdown."""
        request = build(
            v1.ShutdownSidecarRequest, options, cluster=self._cluster, namespace=namespace, pod_name=pod_name
        )
        return self._follow(self._stub().ShutdownSidecar, request, seconds(timeout))

    def drain_node(self, node: str, **options: Unpack[DrainOptions]) -> AsyncGenerator[v1.DrainNodeResponse, None]:
        """Cordons a node and empties it. The drain goes on if you stop reading; a second call attaches to it."""
        request = build(v1.DrainNodeRequest, options, cluster=self._cluster, node=node)
        return self._follow(self._stub().DrainNode, request)

    async def list_drains(self) -> list[v1.Drain]:
        """Each drain, and what holds it."""
        return list((await self._ask(self._stub().ListDrains, v1.ListDrainsRequest(cluster=self._cluster))).drains)

    async def cancel_drain(self, node: str) -> v1.Drain:
        """Stops a drain. The node stays cordoned."""
        request = v1.CancelDrainRequest(cluster=self._cluster, node=node)
        return (await self._ask(self._stub().CancelDrain, request)).drain

    def resume_nodes(
        self, nodes: Iterable[str] = (), **options: Unpack[ResumeOptions]
    ) -> AsyncGenerator[v1.ResumeNodesResponse, None]:
        """Lifts podherd's cordons, and waits for the nodes to be healthy."""
        request = build(v1.ResumeNodesRequest, options, cluster=self._cluster, nodes=nodes)
        return self._follow(self._stub().ResumeNodes, request)

    async def get_server_info(self) -> v1.GetServerInfoResponse:
        """The server's version, clusters, profiles and limits."""
        return await self._ask(self._stub().GetServerInfo, v1.GetServerInfoRequest(cluster=self._cluster))

    def _stub(self) -> "PodLifecycleServiceAsyncStub":
        return cast("PodLifecycleServiceAsyncStub", PodLifecycleServiceStub(self._channels.shared()))

    async def _ask(
        self, method: "grpc.aio.UnaryUnaryMultiCallable[RequestT, ResponseT]", request: RequestT
    ) -> ResponseT:
        with translated():
            return await method(request, timeout=self._timeout, metadata=self._channels.endpoint.metadata())

    async def _follow(
        self,
        method: "grpc.aio.UnaryStreamMultiCallable[RequestT, ResponseT]",
        request: RequestT,
        timeout: float | None = None,
    ) -> AsyncGenerator[ResponseT, None]:
        call = method(request, timeout=timeout, metadata=self._channels.endpoint.metadata())
        try:
            with translated():
                async for step in call:
                    yield step
        finally:
            call.cancel()
