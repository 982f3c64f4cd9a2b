"""What a worker pod's failure means for its task instance. It does no I/O."""

from dataclasses import dataclass
from datetime import datetime, timezone
from enum import Enum, auto

from podherd import v1


@dataclass(frozen=True)
class Instance:
    """A task instance as Airflow's database has it."""

    state: str | None
    try_number: int
    max_tries: int
    end_date: datetime | None
    retries_used: int


class Decision(Enum):
    # The pod's end is no news: the worker had recorded another outcome, or a person has.
    IGNORE = auto()
    # Airflow handles the failure as it would any other.
    FAIL = auto()
    # The worker recorded a retry to which the task has no claim.
    TAKE_RETRY_BACK = auto()
    RETRY = auto()
    # Airflow has already begun the next try, at the task's own expense.
    REFUND = auto()


def has_unearned_retry(instance: Instance, try_number: int) -> bool:
    """Whether the worker recorded a retry only since the plug-in had it."""
    return instance.state == "up_for_retry" and instance.try_number == try_number > instance.max_tries


def may_retry(instance: Instance, allowed: int) -> bool:
    # A try past the last one was never settled, as when podherd was down. It gets no other.
    return instance.retries_used < allowed and instance.try_number <= instance.max_tries + 1


def decide(instance: Instance, try_number: int, verdict: v1.Task, allowed: int) -> Decision:
    """`try_number` is the pod's."""
    is_due = verdict.retryable and instance.retries_used < allowed
    if instance.try_number != try_number:
        has_begun = instance.try_number == try_number + 1 and instance.state in ("scheduled", "queued", "running")
        return Decision.REFUND if is_due and has_begun else Decision.IGNORE
    if instance.state in ("queued", "running"):
        return Decision.RETRY if is_due else Decision.FAIL
    if instance.state not in ("up_for_retry", "failed"):
        return Decision.IGNORE

    # A task that had failed before anything happened to its pod has only itself to blame.
    was_interrupted = instance.end_date is not None and any(
        step.state == v1.TASK_STATE_TERMINATING and step.time.ToDatetime(timezone.utc) <= instance.end_date
        for step in verdict.history
    )
    # Where the worker may still run, `failed` is a person's word or a time-out's, and stays.
    if was_interrupted and is_due and (instance.state == "up_for_retry" or verdict.stop_confirmed):
        return Decision.RETRY
    has_no_claim = has_unearned_retry(instance, try_number)
    return Decision.TAKE_RETRY_BACK if was_interrupted and allowed and has_no_claim else Decision.FAIL
