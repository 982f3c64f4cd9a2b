"""Waiting for one pod on podherd's stream, or in the provider's own way while podherd is unreachable."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import aclosing
from typing import Any, TypeVar

from airflow.providers.common.compat.sdk import Stats

import podherd
from podherd import Amended, Ended, Health, Updated, aio, has_ended, v1
from podherd._errors import is_transient

T = TypeVar("T")
Condition = Callable[[v1.Task], bool]

_RETRY_DELAY = 1.0
_RETRY_DELAY_AFTER_REFUSAL = 30.0


async def first_of(*waits: Coroutine[Any, Any, T]) -> T:
    """The result of the first to end. The others are cancelled."""
    tasks = [asyncio.create_task(wait) for wait in waits]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class Follower:
    """What podherd has said of a pod so far. It holds no connection, and so can serve one event loop after another."""

    def __init__(self, namespace: str, name: str, uid: str, fallback_after: float, log: Any) -> None:
        self.namespace, self.name, self.uid = namespace, name, uid
        self.task: v1.Task | None = None
        self.has_fallen_back = False
        self._fallback_after = fallback_after
        self._log = log
        # While podherd gives no answer: why, and when to stop waiting for one.
        self._problem = ""
        self._fall_back_at = math.inf

    @property
    def verdict(self) -> v1.Task | None:
        return self.task if self.task and has_ended(self.task) else None

    async def ask(self, client: aio.Client, is_done: Condition) -> v1.Task | None:
        """As `wait`, but gives up as soon as podherd does not answer."""
        is_down = asyncio.Event()

        async def give_up() -> None:
            await is_down.wait()

        return await first_of(self._follow(client, is_done, asyncio.Event(), is_down), give_up())

    async def wait(
        self, client: aio.Client, is_done: Condition, fallback: Callable[[], Awaitable[T]] | None = None
    ) -> v1.Task | T | None:
        """The task once it `is_done`, or the result of `fallback`, which runs while podherd is gone for too long."""
        is_up, is_down = asyncio.Event(), asyncio.Event()

        async def fall_back() -> T | None:
            await asyncio.sleep(max(self._fall_back_at - time.monotonic(), 0))
            self._say_fallback()
            return await fallback() if fallback else None

        async def stand_by() -> T | None:
            while True:
                await is_down.wait()
                result: Any = await first_of(fall_back(), is_up.wait())
                if not is_up.is_set():
                    return result  # type: ignore[no-any-return]

        return await first_of(self._follow(client, is_done, is_up, is_down), stand_by())

    async def _follow(
        self, client: aio.Client, is_done: Condition, is_up: asyncio.Event, is_down: asyncio.Event
    ) -> v1.Task:
        def note_health(problem: str, fall_back_at: float = math.inf) -> None:
            self._note_health(problem, fall_back_at)
            (is_down if problem else is_up).set()
            (is_up if problem else is_down).clear()

        if self.verdict and is_done(self.verdict):
            return self.verdict
        while True:
            began = time.monotonic()
            try:
                # It also shows that podherd watches this very pod: one of another cluster is not found.
                found = await client.get_task(namespace=self.namespace, pod_name=self.name, uid=self.uid)
                note_health("")
                if is_done(task := self._note(found.task)):
                    return task
                unfinished = [] if has_ended(task) else [task]
                watch = client.watch(namespaces=[self.namespace], keys=[task.key], unfinished=unfinished)
                async with aclosing(watch):
                    async for event in watch:
                        if isinstance(event, Health):
                            note_health(event.problem, time.monotonic() + self._fallback_after)
                        if not isinstance(event, Updated | Ended | Amended) or event.task.uid != self.uid:
                            continue
                        if is_done(task := self._note(event.task)):
                            return task
            except (podherd.Error, podherd.ConfigurationError) as error:
                will_pass = not isinstance(error, podherd.Error) or is_transient(error)
                note_health(str(error), began + self._fallback_after if will_pass else began)
                await asyncio.sleep(_RETRY_DELAY if will_pass else _RETRY_DELAY_AFTER_REFUSAL)

    def _note(self, task: v1.Task) -> v1.Task:
        """A verdict stays, whatever a server says that has restarted without its memory."""
        if self.verdict is None or self.verdict.state == task.state:
            self.task, self.uid = task, task.uid
        return self.task or task

    def _note_health(self, problem: str, fall_back_at: float) -> None:
        if not problem and self.has_fallen_back:
            self._log.info("podherd answers again")
            self.has_fallen_back = False
        self._problem = problem
        self._fall_back_at = min(self._fall_back_at, fall_back_at) if problem else math.inf

    def _say_fallback(self) -> None:
        if not self.has_fallen_back:
            self.has_fallen_back = True
            self._log.warning("Going on without podherd, in the provider's own way: %s", self._problem)
            Stats.incr("podherd.operator.fallbacks")

    def resume(self, verdict: v1.Task | None, has_fallen_back: bool) -> None:
        """Takes over from a trigger."""
        self.task = verdict or self.task
        if has_fallen_back:
            self.has_fallen_back, self._fall_back_at = True, -math.inf
