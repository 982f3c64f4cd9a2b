"""What the executor does while podherd is unreachable."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from airflow.providers.common.compat.sdk import Stats

log = logging.getLogger("airflow.executors.podherd")

_DATABASE_INTERVAL = 2.0


class Fallback:
    """Runs the provider's own watcher for each namespace whose watch on podherd has been down for too long."""

    def __init__(self, after: float, start_watcher: Callable[[str], Any]) -> None:
        self.is_down = False
        self._after = after
        self._start_watcher = start_watcher
        self._watchers: dict[str, Any] = {}
        self._next_look = 0.0

    def follow(self, outages: Mapping[str, tuple[float, str] | None], now: float) -> None:
        """Takes each namespace's outage, if it has one: since when, and why."""
        had_fallen_back, problem = bool(self._watchers), ""
        self.is_down = any(outages.values())
        for namespace, outage in outages.items():
            if outage is None:
                self._stop(namespace)
            elif now - outage[0] >= self._after and not self._is_watched(namespace):
                self._watchers[namespace], problem = self._start_watcher(namespace), outage[1]

        if self._watchers and not had_fallen_back:
            log.warning("Going on without podherd, with the provider's own watcher: %s", problem)
            Stats.incr("podherd.executor.fallbacks")
        elif had_fallen_back and not self._watchers:
            log.info("podherd answers again")
        Stats.gauge("podherd.executor.fallback", int(bool(self._watchers)))

    def is_time_to_ask_database(self, now: float) -> bool:
        if not self.is_down or now < self._next_look:
            return False
        self._next_look = now + _DATABASE_INTERVAL
        return True

    def close(self) -> None:
        for namespace in list(self._watchers):
            self._stop(namespace)

    def _is_watched(self, namespace: str) -> bool:
        return namespace in self._watchers and self._watchers[namespace].is_alive()

    def _stop(self, namespace: str) -> None:
        # It is a fork of the scheduler, and would run the scheduler's handler for SIGTERM.
        if watcher := self._watchers.pop(namespace, None):
            watcher.kill()
            watcher.join()
