"""The deferred operator's wait."""

import asyncio
import math
import time
import weakref
from functools import cached_property
from typing import Any

from airflow.configuration import conf
from airflow.providers.cncf.kubernetes.triggers.pod import ContainerState, KubernetesPodTrigger
from airflow.triggers.base import TriggerEvent
from google.protobuf import json_format

from podherd import aio, has_ended, is_failure, v1
from podherd.airflow._cause import describe
from podherd.airflow._follower import Follower, first_of
from podherd.airflow._settings import Settings
from podherd.airflow._start import Timeouts, wait_for_start

# Keys in the event. The provider copies `trigger_kwargs` into it, which is how the operator's own come back.
UID_KEY = "podherd_uid"
RETRIES_KEY = "podherd_retries"
VERDICT_KEY = "podherd_verdict"
FALLBACK_KEY = "podherd_fell_back"

_clients: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, aio.Client] = weakref.WeakKeyDictionary()


def verdict_in(event: dict[str, Any]) -> v1.Task | None:
    text = event.get(VERDICT_KEY)
    return json_format.Parse(text, v1.Task(), ignore_unknown_fields=True) if text else None


class PodherdPodTrigger(KubernetesPodTrigger):  # type: ignore[misc]
    """Waits on podherd's stream. All the triggers of one triggerer share a connection."""

    last_log_time: Any

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "podherd.airflow.PodherdPodTrigger", super().serialize()[1]

    @cached_property
    def _settings(self) -> Settings:
        return Settings.read(conf)

    @cached_property
    def _follower(self) -> Follower:
        uid = self.trigger_kwargs.get(UID_KEY, "")
        return Follower(self.pod_namespace, self.pod_name, uid, self._settings.fallback_after, self.log)

    def _podherd(self) -> aio.Client:
        loop = asyncio.get_running_loop()
        if loop not in _clients:
            _clients[loop] = self._settings.aio_client()
        return _clients[loop]

    async def _wait_for_pod_start(self) -> Any:
        timeouts = Timeouts(self.schedule_timeout, self.startup_timeout)  # type: ignore[has-type]
        if left := await wait_for_start(self._follower, self._podherd(), timeouts, self.log):
            self.schedule_timeout, self.startup_timeout = left
            await super()._wait_for_pod_start()
        # Any other state would be taken for the result.
        return ContainerState.RUNNING

    async def _wait_for_container_completion(self) -> Any:
        poll = super()._wait_for_container_completion

        async def time_out() -> Any:
            await asyncio.sleep(min(self.trigger_kwargs.get("_execution_deadline", math.inf) - time.time(), 10**9))
            # It reads the same deadline, and words the event.
            return await poll()

        verdict = self._follower.wait(self._podherd(), has_ended, poll)
        result: Any = await first_of(verdict, time_out(), self._copy_logs())
        if not isinstance(result, v1.Task):
            return TriggerEvent(result.payload | {FALLBACK_KEY: self._follower.has_fallen_back})
        return TriggerEvent(
            {
                "status": "failed" if is_failure(result) else "success",
                "namespace": self.pod_namespace,
                "name": self.pod_name,
                "message": describe(result),
                "last_log_time": self.last_log_time,
                **self.trigger_kwargs,
                VERDICT_KEY: json_format.MessageToJson(result, indent=None),
            }
        )

    async def _copy_logs(self) -> None:
        """Never returns."""
        pod = None
        while self.get_logs and self.logging_interval:
            await asyncio.sleep(self.logging_interval)
            if self._follower.has_fallen_back:
                continue
            try:
                pod = pod or await self._get_pod()
                self.last_log_time = await self.pod_manager.fetch_container_logs_before_current_sec(
                    pod, container_name=self.base_container_name, since_time=self.last_log_time
                )
            except Exception as error:
                self.log.warning("Could not read the pod's log: %s", error)
        await asyncio.Event().wait()
