"""What the pod operator and the Job operator share in taking a verdict."""

import math
import time
from collections.abc import Iterator, Mapping
from functools import cached_property
from http import HTTPStatus
from typing import Any

from airflow.configuration import conf
from airflow.providers.common.compat.sdk import AirflowException, Stats
from kubernetes.client.rest import ApiException

import podherd
from podherd import v1
from podherd.airflow import _private, _stock
from podherd.airflow._cause import describe, printable
from podherd.airflow._inquiry import VERDICT_PATIENCE, Inquiry
from podherd.airflow._settings import CALL_TIMEOUT, Mode, Settings, applies_to, with_dag_defaults


def settings_of(operator: Any) -> Settings | None:
    """None means that the operator runs as stock."""
    if not applies_to(operator, conf):
        return None
    settings = _stock.settings_in_force(conf, with_dag_defaults(operator), operator.log, _private.fits_operators)
    if settings and operator.podherd_leaves_alone:
        operator.log.warning("podherd would leave this operator alone: %s", operator.podherd_leaves_alone)
        Stats.incr("podherd.observe.left_alone")
        return None
    return settings


class Judge:
    """Serves one pod or one Job of an operator's try."""

    def __init__(self, operator: Any, settings: Settings, context: Any) -> None:
        self.operator, self.settings, self.context = operator, settings, context
        self.log = operator.log
        self.is_observing = settings.mode is Mode.OBSERVE
        self._has_said_fallback = False

    @cached_property
    def client(self) -> podherd.Client:
        return self.settings.client(self.within_deadline(CALL_TIMEOUT))

    def close(self) -> None:
        if client := self.__dict__.pop("client", None):
            client.close()

    def time_left(self) -> float:
        """Until the task's `execution_timeout`."""
        if not (timeout := self.operator.execution_timeout):
            return math.inf
        return float((self.context["ti"].start_date + timeout).timestamp()) - time.time()

    def within_deadline(self, seconds: float = VERDICT_PATIENCE) -> float:
        """A wait for podherd must not be what makes a task time out."""
        return min(seconds, max(self.time_left() / 4, 0.5))

    def note_fallback(self, inquiry: Inquiry[Any]) -> None:
        if inquiry.problem and not self._has_said_fallback:
            self._has_said_fallback = True
            self.log.warning("Going on without podherd, in the provider's own way: %s", printable(inquiry.problem))
            Stats.incr("podherd.operator.fallbacks")

    def next_retry(self, verdict: v1.Task | v1.Job, pod_labels: Mapping[str, str], used: int) -> int | None:
        """The number of the infrastructure retry that is due, if one is. `used` counts those of this try."""
        allowed = self.settings.infrastructure_retries
        if not verdict.retryable or used >= allowed or self.time_left() <= 0:
            return None
        used = max(used, self._count_earlier_losses(verdict, pod_labels))
        return used + 1 if used < allowed else None

    def announce_retry(self, verdict: v1.Task | v1.Job, number: int) -> None:
        kind, allowed = "Job" if isinstance(verdict, v1.Job) else "pod", self.settings.infrastructure_retries
        self.log.warning(
            "%s. Starting a new %s: infrastructure retry %d of %d", describe(verdict), kind, number, allowed
        )
        Stats.incr("podherd.operator.infrastructure_retries")

    def _count_earlier_losses(self, verdict: v1.Task | v1.Job, pod_labels: Mapping[str, str]) -> int:
        """How many of the task's other pods or Jobs the infrastructure has taken, as far as podherd remembers."""
        if "run_id" not in pod_labels:
            return 0
        # Clearing a task sets `max_tries` anew, and gives it all its retries back.
        ti = self.context["ti"]
        first_try = min(ti.try_number, ti.max_tries - (self.operator.retries or 0) + 1)
        keys = ("dag_id", "task_id", "run_id", "map_index")
        same_task = [f"{key}={pod_labels[key]}" if key in pod_labels else f"!{key}" for key in keys]
        selector = ",".join([*same_task, "!airflow-worker", "spark-role!=executor"])
        try:
            tasks = list(self.client.list_tasks(namespaces=[verdict.namespace], label_selector=selector))
        except podherd.Error as error:
            self.log.warning("Could not count the retries of earlier tries: %s", printable(str(error)))
            return 0
        lost = {task.job_uid or task.uid for task in tasks if task.retryable and _try_number(task) >= first_try}
        return len(lost - {verdict.uid})


def _try_number(task: v1.Task) -> int:
    label = task.labels.get("try_number", "")
    return int(label) if label.isdecimal() else 0


def is_providers(error: Exception) -> bool:
    """Whether it is the provider's own way to say that a pod or a Job failed."""
    kind = type(error)
    return kind is AirflowException or kind.__module__.startswith(("airflow.providers.cncf.", "kubernetes."))


def is_not_found(error: BaseException) -> bool:
    return isinstance(error, ApiException) and error.status == HTTPStatus.NOT_FOUND


def comes_of_missing_object(error: Exception) -> bool:
    """Whether the provider failed only since what it wanted to read was gone."""
    return is_providers(error) and any(map(is_not_found, _chain(error)))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__
