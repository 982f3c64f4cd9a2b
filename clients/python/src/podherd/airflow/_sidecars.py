"""One attempt to stop the sidecars of a task that has ended."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import podherd
from podherd import v1
from podherd.airflow._cause import printable


class Obstacle(Enum):
    UNKNOWN_CONTAINER = "a container that podherd does not know, which may still be at work"
    UNFLUSHED_DATA = "a sidecar that may still hold the task's data"
    # podherd is down, refuses, or asked in vain.
    FAILURE = "a sidecar that podherd could not stop"


@dataclass
class Attempt:
    obstacle: Obstacle | None = None
    # The sidecars that podherd would stop, and those that it has told to quit.
    planned: list[str] = field(default_factory=list)
    asked: set[str] = field(default_factory=set)


def plan(client: podherd.Client, task: v1.Task, timeout: float, log: Any) -> Attempt:
    """Sends nothing into the pod."""
    try:
        steps = list(
            client.shutdown_sidecar(task.namespace, task.pod_name, uid=task.uid, dry_run=True, timeout=timeout)
        )
    except podherd.NotFound:
        return Attempt()
    except podherd.Error as error:
        if error.reason in ("SIDECAR_UNKNOWN", "WORK_NOT_DONE"):
            return Attempt(Obstacle.UNKNOWN_CONTAINER)
        _warn(log, task, error)
        return Attempt(Obstacle.FAILURE)
    planned = [step for step in steps if step.step == v1.SIDECAR_STEP_PLANNED]
    obstacle = Obstacle.UNFLUSHED_DATA if any(step.may_hold_data for step in planned) else None
    return Attempt(obstacle, [step.container for step in planned])


def stop(client: podherd.Client, task: v1.Task, timeout: float, log: Any, *, is_flush_over: bool) -> Attempt:
    """Proxies are stopped at once, unless a sidecar that may hold data could still need them."""
    attempt = plan(client, task, timeout, log)
    if attempt.obstacle is Obstacle.UNFLUSHED_DATA and is_flush_over:
        attempt.obstacle = None
    if attempt.obstacle or not attempt.planned:
        return attempt
    try:
        for step in client.shutdown_sidecar(task.namespace, task.pod_name, uid=task.uid, timeout=timeout):
            log.info("Sidecars of %s/%s: %s", task.namespace, task.pod_name, printable(step.message))
            if step.step == v1.SIDECAR_STEP_REQUESTED:
                attempt.asked.add(step.container)
    except podherd.Error as error:
        _warn(log, task, error)
        attempt.obstacle = Obstacle.FAILURE
    return attempt


def begin_to_stop(client: podherd.Client, task: v1.Task, timeout: float, log: Any) -> None:
    """Waits for no sidecar: a shutdown goes on when its caller hangs up."""
    steps = client.shutdown_sidecar(task.namespace, task.pod_name, uid=task.uid, let_flush=True, timeout=timeout)
    try:
        if step := next(steps, None):
            log.info("Sidecars of %s/%s: %s", task.namespace, task.pod_name, printable(step.message))
    except podherd.Error as error:
        _warn(log, task, error)
    finally:
        steps.close()


def _warn(log: Any, task: v1.Task, error: podherd.Error) -> None:
    log.warning("Could not stop the sidecars of %s/%s: %s", task.namespace, task.pod_name, printable(str(error)))
