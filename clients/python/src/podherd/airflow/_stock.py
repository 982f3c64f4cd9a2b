"""The ways back to stock Airflow, and the record of where podherd would have left it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from airflow.providers.common.compat.sdk import Stats

from podherd.airflow._settings import Mode, Settings


@contextmanager
def contained(log: Any, purpose: str) -> Iterator[None]:
    """Keeps an error in podherd's own code from Airflow."""
    try:
        yield
    except Exception:
        log.exception("podherd could not %s, and leaves that to Airflow", purpose)
        Stats.incr("podherd.errors")


def settings_in_force(conf: Any, executor_config: Any, log: Any, fits: Callable[[], bool]) -> Settings | None:
    """None means stock Airflow. Bad settings raise, except where podherd is to change nothing."""
    mode = Mode.read(conf, executor_config)
    if mode is Mode.OFF or not fits():
        return None
    if mode is Mode.ENFORCE:
        return Settings.read(conf).for_task(executor_config)
    with contained(log, "read its settings"):
        return Settings.read(conf).for_task(executor_config)
    return None


def note_difference(log: Any, deed: str) -> str:
    """For `mode = observe`. Returns the line."""
    line = f"podherd would have {deed}"
    log.warning("%s", line)
    Stats.incr("podherd.observe.differences")
    return line
