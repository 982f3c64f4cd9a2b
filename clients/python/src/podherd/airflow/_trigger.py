"""The deferred operator's wait."""

import asyncio
import math
import time
import weakref
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Any

from airflow.configuration import conf
from airflow.providers.cncf.kubernetes.triggers.pod import KubernetesPodTrigger
from airflow.providers.common.compat.sdk import Stats
from airflow.triggers.base import TriggerEvent
from google.protobuf import json_format

import podherd
from podherd import Amended, Ended, Health, Updated, has_ended, v1
from podherd.airflow import _outcomes, _private
from podherd.airflow._settings import Settings
from podherd.airflow._stock import contained

# Keys in the event. The provider copies `trigger_kwargs` into it, which is how the operator's own come back.
UID_KEY = "podherd_uid"
RETRIES_KEY = "podherd_retries"
VERDICT_KEY = "podherd_verdict"

_PROBE_INTERVAL = 2.0
# For this long before the task's `execution_timeout` the provider polls, so that no delay of podherd's can pass it.
_DEADLINE_MARGIN = 30.0


def verdict_in(event: dict[str, Any]) -> v1.Task | None:
    text = event.get(VERDICT_KEY)
    return json_format.Parse(text, v1.Task(), ignore_unknown_fields=True) if text else None


class _Connection:
    """All the triggers of one triggerer share it."""

    def __init__(self) -> None:
        self.client = Settings.read(conf).aio_client()
        self._probing: asyncio.Task[None] | None = None

    def outage(self) -> "asyncio.Task[None]":
        """Ends when podherd stops answering. A stream takes far longer to tell that from a quiet pod."""
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self._probe())
        return self._probing

    async def _probe(self) -> None:
        with suppress(podherd.Error, podherd.ConfigurationError):
            while True:
                await asyncio.sleep(_PROBE_INTERVAL)
                await self.client.get_server_info()


_connections: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Connection] = weakref.WeakKeyDictionary()


class PodherdPodTrigger(_private.TriggerHooks, KubernetesPodTrigger):  # type: ignore[misc]
    """The provider's trigger, which reads no pod for as long as podherd says that it runs."""

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "podherd.airflow.PodherdPodTrigger", super().serialize()[1]

    async def wait_for_end(self, poll: Callable[[], Any]) -> Any:
        began, task = time.monotonic(), None
        # To copy logs, the provider has to poll.
        if not (self.get_logs and self.logging_interval) and _private.fits_operators():
            with contained(self.log, "follow the pod"):
                task = await self._follow_while_podherd_answers()
        if task and self.poll_interval:
            # Airflow before 3.4 can fail a task that resumes very soon, so this is never quicker than polling.
            await asyncio.sleep((began - time.monotonic()) % self.poll_interval)
        event = await poll()
        if not (task and _outcomes.is_verdict(task)):
            return event
        return TriggerEvent(event.payload | {VERDICT_KEY: json_format.MessageToJson(task, indent=None)})

    async def _follow_while_podherd_answers(self) -> v1.Task | None:
        patience = (self.execution_deadline or math.inf) - time.time() - _DEADLINE_MARGIN
        if patience <= 0 or not self.trigger_kwargs.get(UID_KEY):
            return None
        loop = asyncio.get_running_loop()
        if loop not in _connections:
            _connections[loop] = _Connection()
        connection = _connections[loop]
        following, outage = asyncio.create_task(self._follow(connection.client)), connection.outage()
        try:
            await asyncio.wait([following, outage], timeout=min(patience, 10**9), return_when=asyncio.FIRST_COMPLETED)
            if following.done():
                return following.result()
            problem = "it does not answer" if outage.done() else ""
        except (podherd.Error, podherd.ConfigurationError) as error:
            problem = str(error)
        finally:
            following.cancel()
        if problem:
            self.log.info("Polling the pod, since podherd can't follow it: %s", problem)
            Stats.incr("podherd.trigger.fallbacks")
        return None

    async def _follow(self, client: podherd.aio.Client) -> v1.Task:
        """Until the provider would find the base container ended."""
        uid = self.trigger_kwargs[UID_KEY]
        # It also shows that podherd watches this very pod: one of another cluster is not found.
        task = (await client.get_task(namespace=self.pod_namespace, pod_name=self.pod_name, uid=uid)).task
        if self._is_over(task):
            return task
        async with aclosing(client.watch(namespaces=[self.pod_namespace], keys=[task.key], unfinished=[task])) as watch:
            async for event in watch:
                if isinstance(event, Health) and not event.live:
                    raise podherd.Unavailable(event.problem)
                if isinstance(event, Updated | Ended | Amended) and event.task.uid == uid and self._is_over(event.task):
                    return event.task
        raise podherd.Unavailable("the watch ended")

    def _is_over(self, task: v1.Task) -> bool:
        bases = (each for each in task.containers if each.name == self.base_container_name)
        return has_ended(task) or any(each.state == v1.CONTAINER_STATE_TERMINATED for each in bases)
