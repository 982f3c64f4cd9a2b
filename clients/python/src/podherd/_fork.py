"""Gets this package's threads out of gRPC for a fork, and keeps the child away from what it inherits.

gRPC survives a fork only if no thread waits inside it. So a fork disconnects the blocking watches, which then resume
from their tokens, and waits for the calls in flight. A stream that can't be begun again is left running.
"""

import ctypes
import gc
import importlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import grpc

T = TypeVar("T")

# gRPC imports these with the first channel. A child that is forked during an import waits for ever for its lock.
importlib.import_module("grpc._channel")
importlib.import_module("grpc.experimental")

# Before this release, a child that is forked during a call shares its parent's epoll set. Each process then gets
# the other's pointers from it.
_SHARES_POLLING = tuple(map(int, grpc.__version__.split(".")[:2])) < (1, 80)
# With this setting gRPC pauses its own threads for a fork.
_PAUSES_THREADS = os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "").lower() in ("1", "true", "yes")
# How long a fork waits for the lock, and then for the calls.
_PATIENCE = 2.0

# A fork waits for this lock, so hold it only for steps that don't wait for the network.
lock = threading.RLock()

_objects: weakref.WeakSet[Any] = weakref.WeakSet()
_calls: set[object] = set()
# Each ends a stream, whose reader begins it again after the fork.
interrupts: set[Callable[[], None]] = set()
_anchor: list[grpc.Channel] = []
_at_fork: list[Any] = []
_was_calling = _was_polling = False
_inherits_call = _inherits_poller = False


def owned(grpc_object: T) -> T:
    """Marks a channel or a streaming call as this process's."""
    with lock:
        _objects.add(grpc_object)
    return grpc_object


def keep_grpc_running(address: str) -> None:
    """Holds a channel that never connects. gRPC shuts down with its last channel, and a fork must not meet that."""
    with lock:
        if not _anchor:
            _anchor.append(owned(grpc.insecure_channel(address)))


@contextmanager
def calling() -> Iterator[None]:
    """For a blocking call with one answer. It does not begin during a fork, and a fork waits for its end."""
    call = object()
    try:
        with lock:
            _calls.add(call)
        yield
    finally:
        _calls.discard(call)


@contextmanager
def cancelling(call: Any) -> Iterator[threading.Event]:
    """Has a fork cancel a streaming call. The event tells whether one did."""
    was_cancelled, is_over = threading.Event(), threading.Event()

    def interrupt() -> None:
        if not call.done():
            was_cancelled.set()
            call.cancel()
            is_over.wait(_PATIENCE)

    if call.add_callback(is_over.set):
        interrupts.add(interrupt)
    try:
        yield was_cancelled
    finally:
        interrupts.discard(interrupt)


def require_usable_grpc(*, is_asyncio: bool) -> None:
    """Raises where a new channel would hang this process, or crash its parent."""
    if _SHARES_POLLING and not _PAUSES_THREADS and (_inherits_call or _inherits_poller):
        raise RuntimeError(
            f"grpcio {grpc.__version__} can't be used in a process that was forked during a call; "
            "upgrade grpcio, or spawn the process"
        )
    if is_asyncio and _inherits_poller:
        raise RuntimeError(
            "grpc.aio can't be used in a process that was forked while its parent used it; "
            "use podherd.Client, or spawn the process"
        )


def require_process(pid: int) -> None:
    if pid != os.getpid():
        raise RuntimeError("a watch or a stream can't be read in a forked process; start a new one")


def _has_poller() -> bool:
    """grpc.aio starts one thread for the whole process, and does not start it again in a child."""
    return any(thread.name.endswith("(_poll_wrapper)") for thread in threading.enumerate())


def _before() -> None:
    global _was_calling, _was_polling
    # The poller ends only when the last asyncio channel and call are freed, and they can be in reference cycles.
    if _has_poller():
        gc.collect()
    # With GRPC_ENABLE_FORK_SUPPORT, gRPC may have paused a thread that the lock's holder is waiting for.
    lock.acquire(timeout=_PATIENCE)
    _at_fork[:] = _objects
    # Ending a stream would wait for a paused thread.
    if not _PAUSES_THREADS:
        for interrupt in list(interrupts):
            interrupt()
    deadline = time.monotonic() + _PATIENCE
    while _calls and time.monotonic() < deadline:
        time.sleep(0.001)
    _was_calling = bool(_calls) or any(isinstance(each, grpc.Future) and not each.done() for each in _at_fork)
    _was_polling = _has_poller()


def _in_parent() -> None:
    _at_fork.clear()
    with suppress(RuntimeError):
        lock.release()


def _in_child() -> None:
    global lock, _inherits_call, _inherits_poller
    lock = threading.RLock()
    _inherits_call |= _was_calling
    _inherits_poller |= _was_polling
    # Never freed, even at exit: their finalizers would cancel the parent's calls, or wait for its threads.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(tuple(_at_fork)))
    _at_fork.clear()
    _objects.clear()
    _calls.clear()
    interrupts.clear()
    # Every call takes this lock of gRPC's, which has no fork handler.
    if hasattr(observability := getattr(grpc, "_observability", None), "_plugin_lock"):
        vars(observability)["_plugin_lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
