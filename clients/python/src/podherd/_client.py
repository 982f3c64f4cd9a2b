"""The blocking client."""

import threading
import weakref
from collections.abc import Generator, Iterable, Iterator
from typing import Self, TypeVar, Unpack

import grpc

from podherd import v1
from podherd._endpoint import DEFAULT_ADDRESS, Channels, Endpoint, Security
from podherd._errors import translated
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
from podherd._watch import Watch
from podherd.v1.service_pb2_grpc import PodLifecycleServiceStub

RequestT = TypeVar("RequestT")
ResponseT = TypeVar("ResponseT")


class Client:
    """A connection to podherd, for one cluster. It can be shared between threads.

    `timeout` bounds each call that has a single answer. A call that yields steps begins when you iterate.
    """

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, cluster: str = "", timeout: Seconds = 30, **security: Unpack[Security]
    ) -> None:
        self._cluster = cluster
        self._timeout = seconds(timeout)
        self._channels = Channels(Endpoint(address, **security), grpc.insecure_channel, grpc.secure_channel)
        self._watches: weakref.WeakSet[Watch] = weakref.WeakSet()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends every watch and call."""
        with self._lock:
            for watch in self._watches:
                watch.close()
            for channel in self._channels.close():
                channel.close()

    def watch(
        self,
        *,
        expected_keys: Iterable[str] = (),
        unfinished: Iterable[v1.Task] = (),
        remember: int = DEFAULT_REMEMBER,
        **filters: Unpack[Filters],
    ) -> Watch:
        """Every matching task, then `Synced`, then each change, through any outage.

        `unfinished` are tasks that you saw earlier: each gets an event, even if its pod is gone by now.
        `remember` is how many endings of deleted pods are kept, so as not to report them twice.
        """
        request = build(v1.WatchTaskStatesRequest, filters, cluster=self._cluster, expected_keys=expected_keys)
        watch = Watch(self._channels, Tracker(request, unfinished, remember), self._timeout)
        with self._lock:
            self._channels.require_open()
            self._watches.add(watch)
        return watch

    def wait_for(
        self, key: str, *, namespace: str, profile: str = "", uid: str = "", timeout: Seconds | None = None
    ) -> v1.Task:
        """Waits until no pod of the key is unfinished, and returns the newest one's task.

        Where keys are reused, pass the pod's `uid`: podherd may not have seen a pod that you just created.
        """
        waiter = Waiter(key, namespace, profile, uid)
        with self.watch(expected_keys=[key], **waiter.filters) as watch:
            timer = threading.Timer(threading.TIMEOUT_MAX if timeout is None else seconds(timeout) or 0, watch.close)
            timer.daemon = True
            timer.start()
            try:
                for event in watch:
                    if task := waiter.verdict(event):
                        return task
            finally:
                timer.cancel()
        raise waiter.timed_out()

    def get_task(self, **name: Unpack[TaskName]) -> v1.GetTaskResponse:
        """One task, named by `uid`, `key` or `pod_name`, and its pod's warning Events."""
        return self._ask(self._stub().GetTask, build(v1.GetTaskRequest, name, cluster=self._cluster))

    def list_tasks(self, *, page_size: int = 0, **filters: Unpack[Filters]) -> Iterator[v1.Task]:
        """Every matching task, fetched a page at a time."""
        request = build(v1.ListTasksRequest, filters, cluster=self._cluster, page_size=page_size)
        while True:
            page = self._ask(self._stub().ListTasks, request)
            yield from page.tasks
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def kill_task(self, *, grace_period: Seconds | None = None, reason: str = "", **name: Unpack[TaskName]) -> v1.Task:
        """Deletes an unfinished task's pod. Returns once the deletion has begun."""
        request = build(v1.KillTaskRequest, name, cluster=self._cluster, grace_period=grace_period, reason=reason)
        return self._ask(self._stub().KillTask, request).task

    def shutdown_sidecar(
        self, namespace: str, pod_name: str, *, timeout: Seconds | None = None, **options: Unpack[SidecarOptions]
    ) -> Generator[v1.ShutdownSidecarResponse, None, None]:
        """Stops a finished pod's sidecars. `timeout` ends the wait, not the shutdown."""
        request = build(
            v1.ShutdownSidecarRequest, options, cluster=self._cluster, namespace=namespace, pod_name=pod_name
        )
        return self._follow(self._stub().ShutdownSidecar, request, seconds(timeout))

    def drain_node(self, node: str, **options: Unpack[DrainOptions]) -> Generator[v1.DrainNodeResponse, None, None]:
        """Cordons a node and empties it. The drain goes on if you stop reading; a second call attaches to it."""
        request = build(v1.DrainNodeRequest, options, cluster=self._cluster, node=node)
        return self._follow(self._stub().DrainNode, request)

    def list_drains(self) -> list[v1.Drain]:
        """Each drain, and what holds it."""
        return list(self._ask(self._stub().ListDrains, v1.ListDrainsRequest(cluster=self._cluster)).drains)

    def cancel_drain(self, node: str) -> v1.Drain:
        """Stops a drain. The node stays cordoned."""
        return self._ask(self._stub().CancelDrain, v1.CancelDrainRequest(cluster=self._cluster, node=node)).drain

    def resume_nodes(
        self, nodes: Iterable[str] = (), **options: Unpack[ResumeOptions]
    ) -> Generator[v1.ResumeNodesResponse, None, None]:
        """Lifts podherd's cordons, and waits for the nodes to be healthy."""
        request = build(v1.ResumeNodesRequest, options, cluster=self._cluster, nodes=nodes)
        return self._follow(self._stub().ResumeNodes, request)

    def get_server_info(self) -> v1.GetServerInfoResponse:
        """The server's version, clusters, profiles and limits."""
        return self._ask(self._stub().GetServerInfo, v1.GetServerInfoRequest(cluster=self._cluster))

    def _stub(self) -> PodLifecycleServiceStub:
        with self._lock:
            return PodLifecycleServiceStub(self._channels.shared())

    def _ask(self, method: "grpc.UnaryUnaryMultiCallable[RequestT, ResponseT]", request: RequestT) -> ResponseT:
        with translated():
            return method(request, timeout=self._timeout, metadata=self._channels.endpoint.metadata())

    def _follow(
        self,
        method: "grpc.UnaryStreamMultiCallable[RequestT, ResponseT]",
        request: RequestT,
        timeout: float | None = None,
    ) -> Generator[ResponseT, None, None]:
        call = method(request, timeout=timeout, metadata=self._channels.endpoint.metadata())
        try:
            with translated():
                yield from call
        finally:
            call.cancel()
