"""Asking podherd how a pod or a Job ended, without ever depending on an answer."""

import time
from collections.abc import Callable
from typing import Generic, TypeVar

import podherd
from podherd import v1
from podherd._errors import is_transient

Work = TypeVar("Work", v1.Task, v1.Job)

# podherd holds a verdict back for at most 10 s after the exit, for a cause that comes late.
VERDICT_PATIENCE = 12.0


class Inquiry(Generic[Work]):
    """Once podherd has failed to answer it is not asked again, so an outage costs a task one call at most."""

    def __init__(self, get: Callable[..., Work], uid: str, fallback_after: float) -> None:
        """`get` looks the work up by its name, and takes a `uid` to narrow that."""
        self.uid = uid
        # Why podherd is no longer asked.
        self.problem = ""
        self._get: Callable[..., Work] = get
        self._fallback_after = fallback_after
        self._is_checked = False

    def wait(self, is_done: Callable[[Work], bool], patience: float = VERDICT_PATIENCE) -> Work | None:
        """The work once it `is_done`, or as it is when the patience ends. None if podherd gives no answer."""
        deadline, pause = time.monotonic() + patience, 0.05
        while (work := self.ask()) and not is_done(work) and time.monotonic() + pause < deadline:
            time.sleep(pause)
            pause = min(pause * 2, 0.5)
        return work

    def ask(self) -> Work | None:
        give_up_at = time.monotonic() + self._fallback_after
        while not self.problem:
            try:
                return self._look_up()
            except (podherd.Error, podherd.ConfigurationError) as error:
                if isinstance(error, podherd.Error) and is_transient(error) and time.monotonic() < give_up_at:
                    time.sleep(1)
                else:
                    self.problem = str(error)
        return None

    def _look_up(self) -> Work:
        # podherd checks a name with the API server, so one that is cut off from its cluster says so at once.
        if not self._is_checked:
            newest = self._get()
            self._is_checked = True
            self.uid = self.uid or newest.uid
            if newest.uid == self.uid:
                return newest
        return self._get(uid=self.uid)


def about_pod(client: podherd.Client, namespace: str, name: str, uid: str, fallback_after: float) -> Inquiry[v1.Task]:
    def get(uid: str = "") -> v1.Task:
        return client.get_task(namespace=namespace, pod_name=name, uid=uid).task

    return Inquiry(get, uid, fallback_after)


def about_job(client: podherd.Client, namespace: str, name: str, uid: str, fallback_after: float) -> Inquiry[v1.Job]:
    def get(uid: str = "") -> v1.Job:
        return client.get_job(namespace=namespace, name=name, uid=uid)

    return Inquiry(get, uid, fallback_after)
