"""How long `wait_for_job` looks for its Job, and which ending it returns."""

import math
import time

from podherd import v1
from podherd._errors import DeadlineExceeded, Error, NotFound, is_transient
from podherd._events import JobEnded, JobEvent
from podherd._tracker import Backoff

# How long a new Job may take to reach podherd's cache.
ARRIVAL_GRACE = 2.0


class JobWaiter:
    """GetJob says which Job is meant, and a watch then follows that UID."""

    def __init__(self, request: v1.GetJobRequest, timeout: float | None) -> None:
        if not (request.name or request.uid):
            raise ValueError("wait_for_job needs a name or a uid")
        self.request = request
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._absent_since: float | None = None
        self._backoff = Backoff()

    def time_left(self, at_most: float | None = None) -> float | None:
        left = max(min(self._deadline - time.monotonic(), math.inf if at_most is None else at_most), 0)
        return None if left == math.inf else left

    def delay_after(self, error: Error) -> float:
        """The time until the next GetJob. Raises if there should be none."""
        if not (is_transient(error) or (isinstance(error, NotFound) and self._may_yet_arrive())):
            raise error
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise self.timed_out() from error
        return min(self._backoff.next_delay(), left)

    def verdict(self, job: v1.Job, event: JobEvent) -> v1.Job | None:
        return event.job if isinstance(event, JobEnded) and event.job.uid == job.uid else None

    def timed_out(self) -> DeadlineExceeded:
        place = f" in {self.request.namespace}" if self.request.namespace else ""
        name = self.request.name or self.request.uid
        return DeadlineExceeded(f"the Job {name!r}{place} was not seen to end in time")

    def _may_yet_arrive(self) -> bool:
        """Only with a namespace and a name can podherd check an absence with the API server."""
        if self.request.namespace and self.request.name:
            return False
        if self._absent_since is None:
            self._absent_since = time.monotonic()
        return time.monotonic() - self._absent_since < ARRIVAL_GRACE
