"""Waiting for a pod to start, within the operator's time limits."""

import asyncio
from typing import Any, NamedTuple

from podherd import aio, has_ended, v1
from podherd.airflow._cause import printable
from podherd.airflow._follower import Follower

# The provider reads the kubelet's message to tell which of these will pass.
_PULL_PROBLEMS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")


class Timeouts(NamedTuple):
    schedule: float
    startup: float


async def wait_for_start(follower: Follower, client: aio.Client, timeouts: Timeouts, log: Any) -> Timeouts | None:
    """None once the pod has started or ended. Otherwise the provider takes over, with the time that is left."""
    loop = asyncio.get_running_loop()
    for is_done, stage in ((_is_scheduled, "schedule"), (_has_started_or_cannot, "startup")):
        began, limit = loop.time(), getattr(timeouts, stage)
        try:
            task = await asyncio.wait_for(follower.ask(client, is_done), limit)
        except asyncio.TimeoutError:
            task = None
        if task is None or cannot_pull(task):
            if follower.task and follower.task.reason:
                log.warning("The pod has not started: %s: %s", follower.task.reason, printable(follower.task.message))
            return timeouts._replace(**{stage: max(round(limit - (loop.time() - began)), 0)})
    return None


def _is_scheduled(task: v1.Task) -> bool:
    return task.state != v1.TASK_STATE_PENDING


def _has_started_or_cannot(task: v1.Task) -> bool:
    return has_ended(task) or task.pod_phase == "Running" or cannot_pull(task)


def cannot_pull(task: v1.Task) -> bool:
    is_pending = task.pod_phase == "Pending" and not has_ended(task)
    return is_pending and any(container.reason in _PULL_PROBLEMS for container in task.containers)
