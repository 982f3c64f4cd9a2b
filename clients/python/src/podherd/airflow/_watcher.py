"""The executor's watch on podherd. It runs beside the provider's own watcher, and never in its place."""

import logging
import threading
from collections.abc import Callable
from typing import Any

import podherd
from podherd import v1

log = logging.getLogger("airflow.executors.podherd")

_RETRY_DELAY_AFTER_REFUSAL = 30.0


class Watcher(threading.Thread):
    def __init__(self, open_watch: Callable[..., podherd.Watch], report: Callable[[podherd.Event], Any]) -> None:
        super().__init__(name="podherd-watcher", daemon=True)
        # Why podherd gives no current states.
        self.problem = ""
        self._open_watch = open_watch
        self._watch = open_watch()
        self._report = report
        self._unfinished: dict[str, v1.Task] = {}
        self._is_new = False
        self._closed = threading.Event()

    def run(self) -> None:
        while not self._closed.is_set():
            try:
                for event in self._watch:
                    self._note(event)
                    self._report(event)
                return
            except Exception as error:
                log.error("podherd refuses the watch: %s", error)
                self.problem = str(error)
            if not self._closed.wait(_RETRY_DELAY_AFTER_REFUSAL):
                self._watch = self._open_watch(unfinished=self._unfinished.values())
                self._is_new = True

    def close(self) -> None:
        self._closed.set()
        self._watch.close()

    def _note(self, event: podherd.Event) -> None:
        match event:
            case podherd.Health(live=False):
                self.problem = event.problem or "it gives no current states"
                self._is_new = False
            # A new watch takes itself to be live until it says otherwise.
            case podherd.Health() | podherd.Synced() if self._is_new or isinstance(event, podherd.Health):
                self.problem = ""
            case podherd.Updated(task):
                self._unfinished[task.uid] = task
            case podherd.Ended(task) | podherd.Removed(task):
                self._unfinished.pop(task.uid, None)
