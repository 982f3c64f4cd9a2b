"""An operator's blocking calls to podherd about its pod."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

import podherd
from podherd import aio, has_ended, v1
from podherd.airflow import _outcomes
from podherd.airflow._cause import printable
from podherd.airflow._follower import Condition, Follower
from podherd.airflow._settings import Settings
from podherd.airflow._start import Timeouts, cannot_pull, wait_for_start

T = TypeVar("T")

_LOG_LINES = 20
_MAX_LOG_BYTES = 4096
_LOG_TIMEOUT = 10
# The operator stops this one itself, once it has read the XCom.
_XCOM_SIDECAR = "airflow-xcom-sidecar"
_ISTIO_SIDECAR = "istio-proxy"
_OTHER_ROLES = (v1.CONTAINER_ROLE_SIDECAR, v1.CONTAINER_ROLE_HELPER)


class WatchedPod(Follower):
    def __init__(self, settings: Settings, namespace: str, name: str, uid: str, log: Any) -> None:
        super().__init__(namespace, name, uid, settings.fallback_after, log)
        self._settings = settings
        self.is_gone = False
        # The sidecars that podherd told to quit.
        self.stopped: set[str] = set()
        self._last_lines: list[str] | None = None

    async def wait_for_start(self, timeouts: Timeouts) -> Timeouts | None:
        async with self._settings.aio_client() as client:
            return await wait_for_start(self, client, timeouts, self._log)

    def wait_for_verdict(self) -> v1.Task | None:
        """None if podherd is gone for too long, or if the provider has to judge a pod that can't pull its image."""
        self._wait(lambda task: has_ended(task) or cannot_pull(task))
        return self.verdict

    def catch_up(self) -> None:
        """Learns the verdict if there is one, or if the pod is being ended from outside."""
        self._call(lambda client: self.ask(client, lambda task: task.state != v1.TASK_STATE_TERMINATING))

    def stop_sidecars(self) -> None:
        """For a pod that has its verdict. Waits for its helpers, and then up to `sidecar_timeout` for its sidecars."""
        task = self._wait(lambda task: not _has_working_helper(task))
        if task is None or not _outcomes.is_held(task):
            return

        async def stop(client: aio.Client) -> None:
            # No sidecar is stopped before the XCom's has gone.
            await self.ask(client, lambda task: not _outcomes.lingering(task, v1.CONTAINER_ROLE_HELPER))
            try:
                async for step in client.shutdown_sidecar(self.namespace, self.name, uid=self.uid):
                    self._log.info("Sidecars: %s", printable(step.message))
                    if step.step == v1.SIDECAR_STEP_REQUESTED:
                        self.stopped.add(step.container)
            except podherd.Error as error:
                self._log.warning("Could not stop the sidecars: %s", printable(str(error)))
            await self.ask(client, lambda task: not _outcomes.is_held(task))

        try:
            self._call(lambda client: asyncio.wait_for(stop(client), self._settings.sidecar_timeout))
        except asyncio.TimeoutError:
            self._log.warning("A sidecar still runs after [podherd] sidecar_timeout")

    def unfinished_containers(self) -> list[str]:
        """For a pod that is gone: those that were not seen to exit 0, and for which the provider would have waited."""
        self._call(lambda client: self.ask(client, lambda task: task.pod_deleted))
        others = [each for each in self.task.containers if each.role in _OTHER_ROLES] if self.task else []
        if any(each.name in (_ISTIO_SIDECAR, _XCOM_SIDECAR) for each in others):
            return []
        unfinished = (each.name for each in others if each.exit_code or not each.HasField("exit_code"))
        return [name for name in unfinished if name not in self.stopped]

    def last_lines(self) -> list[str]:
        """Of the container that decided, from the kubelet or as podherd kept them. They are read once."""
        if self._last_lines is None:
            self._last_lines = self._read_last_lines()
        return self._last_lines

    def _read_last_lines(self) -> list[str]:
        async def read(client: aio.Client) -> bytes:
            name = {"namespace": self.namespace, "pod_name": self.name, "uid": self.uid}
            log = b""
            async for piece in client.get_task_logs(tail_lines=_LOG_LINES, timeout=_LOG_TIMEOUT, **name):  # type: ignore[arg-type]
                log = (log + piece.data)[-_MAX_LOG_BYTES:]
            return log

        try:
            return [printable(line) for line in self._call(read).decode(errors="replace").splitlines()]
        except podherd.Error as error:
            self._log.info("podherd has no log lines to add: %s", printable(str(error)))
            return []

    def count_earlier_losses(self, labels: Mapping[str, str], first_try: int) -> int:
        """How many other pods with these labels the infrastructure has taken, as far as podherd remembers."""

        async def count(client: aio.Client) -> int:
            selector = ",".join(f"{key}={value}" for key, value in labels.items()) + ",spark-role!=executor"
            tasks = client.list_tasks(namespaces=[self.namespace], label_selector=selector)
            lost = [
                task.labels.get("try_number", "") async for task in tasks if task.retryable and task.uid != self.uid
            ]
            return sum(number.isdecimal() and int(number) >= first_try for number in lost)

        try:
            return self._call(count)
        except podherd.Error as error:
            self._log.warning("Could not count the retries of earlier tries: %s", error)
            return 0

    def wait_until_gone(self) -> None:
        self._wait(lambda task: task.pod_deleted)

    def _wait(self, is_done: Condition) -> v1.Task | None:
        return self._call(lambda client: self.wait(client, is_done))

    def _call(self, call: Callable[[aio.Client], Awaitable[T]]) -> T:
        async def connected() -> T:
            async with self._settings.aio_client() as client:
                return await call(client)

        return asyncio.run(connected())


def _has_working_helper(task: v1.Task) -> bool:
    helpers = _outcomes.lingering(task, v1.CONTAINER_ROLE_HELPER)
    return any(helper.name != _XCOM_SIDECAR and helper.state == v1.CONTAINER_STATE_RUNNING for helper in helpers)
