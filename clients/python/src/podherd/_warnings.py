"""What a call's result does not tell. These are logged, since a filter could turn `warnings.warn` into an error."""

import logging
import os
import traceback
import warnings
import weakref
from collections.abc import Iterable

from podherd import v1

log = logging.getLogger("podherd")


def one_try(task: v1.Task) -> None:
    log.warning(
        "wait_for gives the result of one try of the Job %s/%s, which may retry or need more completions; "
        "for the Job's result, call wait_for_job(%r, namespace=%r)",
        task.namespace,
        task.job_name,
        task.job_name,
        task.namespace,
    )


def of_kill(response: v1.KillTaskResponse) -> None:
    if response.warning:
        log.warning("kill_task on pod %s/%s: %s", response.task.namespace, response.task.pod_name, response.warning)


def of_list(request: v1.ListTasksRequest, page: v1.ListTasksResponse) -> None:
    """Only at the first page."""
    if page.HasField("complete_since") and not request.page_token:
        since = page.complete_since.ToJsonString()
        log.warning("list_tasks may lack tasks that ended before %s: podherd remembers no further back", since)
    if not request.page_token:
        _of_unseen_times("list_tasks may lack tasks", page.gaps)


def of_job_list(request: v1.ListJobsRequest, page: v1.ListJobsResponse) -> None:
    """Only at the first page."""
    if request.page_token:
        return
    forgotten = [gap.end for gap in page.gaps if gap.cause in ("BeforeStart", "Dropped")]
    if forgotten and (request.HasField("ended_after") or request.HasField("ended_before")):
        since = max(forgotten, key=lambda end: end.ToNanoseconds()).ToJsonString()
        log.warning("list_jobs may lack Jobs that ended before %s: podherd remembers no further back", since)
    _of_unseen_times("list_jobs may lack Jobs", page.gaps)


def _of_unseen_times(lack: str, gaps: Iterable[v1.Gap]) -> None:
    for gap in gaps:
        if gap.cause in ("Missed", "Behind"):
            start, end = gap.start.ToJsonString(), gap.end.ToJsonString()
            log.warning("%s that ended from %s to %s: podherd did not see them", lack, start, end)


def unless_iterated(steps: object, method: str) -> "weakref.finalize[[], object]":
    """Warns when `steps` is dropped, or at exit, unless the result is detached first.

    That is a mistake in the program, so it is also a `RuntimeWarning`, as for a coroutine that was never awaited.
    """
    # Below the caller are the client's method, its `_steps`, and this function.
    caller = traceback.extract_stack(limit=4)[0]
    pid = os.getpid()

    def warn() -> None:
        if os.getpid() == pid:
            message = f"{method}() was never iterated, so it did nothing: loop over its steps"
            log.error("%s (%s, line %s)", message, caller.filename, caller.lineno)
            warnings.warn_explicit(message, RuntimeWarning, caller.filename, caller.lineno or 0)

    return weakref.finalize(steps, warn)
