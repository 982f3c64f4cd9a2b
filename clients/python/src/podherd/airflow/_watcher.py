"""The executor's watch on podherd."""

import logging
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

import podherd
from podherd import v1
from podherd.airflow._ledger import News

log = logging.getLogger("airflow.executors.podherd")

_RETRY_DELAY_AFTER_REFUSAL = 30.0


class Watcher(threading.Thread):
    """Takes the place of the provider's watcher process, and so has `terminate` and `kill`."""

    def __init__(self, open_watch: Callable[..., podherd.Watch], inbox: SimpleQueue[News]) -> None:
        super().__init__(name="podherd-watcher", daemon=True)
        # A refusal of the first watch, which means that the settings are wrong.
        self.error: Exception | None = None
        # Since when podherd has given no current states, and why.
        self.outage: tuple[float, str] | None = None
        self._open_watch = open_watch
        self._watch = open_watch()
        self._inbox = inbox
        self._unfinished: dict[str, v1.Task] = {}
        self._has_heard = self._is_new = False
        self._closed = threading.Event()

    def run(self) -> None:
        while not self._closed.is_set():
            try:
                for event in self._watch:
                    self._note(event)
                    self._inbox.put(event)
                return
            except Exception as error:
                if not self._has_heard:
                    self.error = error
                    return
                log.error("podherd refuses the watch: %s", error)
                self._note(podherd.Health(live=False, problem=str(error)))
            if not self._closed.wait(_RETRY_DELAY_AFTER_REFUSAL):
                self._watch = self._open_watch(unfinished=self._unfinished.values())
                self._is_new = True

    def _note(self, event: podherd.Event) -> None:
        self._has_heard = True
        match event:
            case podherd.Health(live=False):
                self.outage = self.outage or (time.monotonic(), event.problem)
                self._is_new = False
            # A new watch takes itself to be live until it says otherwise.
            case podherd.Health() | podherd.Synced() if self._is_new or isinstance(event, podherd.Health):
                self.outage = None
            case podherd.Updated(task):
                self._unfinished[task.uid] = task
            case podherd.Ended(task) | podherd.Removed(task):
                self._unfinished.pop(task.uid, None)

    def terminate(self) -> None:
        self._closed.set()
        self._watch.close()

    kill = terminate
