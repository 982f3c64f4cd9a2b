"""What a watch yields. More kinds may be added: ignore those that you don't know."""

from dataclasses import dataclass

from podherd import v1


def has_ended(task: v1.Task) -> bool:
    """Whether the task has its verdict."""
    return task.state in (v1.TASK_STATE_SUCCEEDED, v1.TASK_STATE_FAILED, v1.TASK_STATE_KILLED, v1.TASK_STATE_LOST)


@dataclass(frozen=True, slots=True)
class Updated:
    """An unfinished task, as it is now."""

    task: v1.Task


@dataclass(frozen=True, slots=True)
class Ended:
    """A task's verdict. A watch yields it once for each pod."""

    task: v1.Task


@dataclass(frozen=True, slots=True)
class Amended:
    """A task after its `Ended`, with the same verdict: its sidecars may have stopped, or its pod be gone."""

    task: v1.Task


@dataclass(frozen=True, slots=True)
class Removed:
    """An unfinished task left the label selector. `task` is as the watch last showed it."""

    task: v1.Task


@dataclass(frozen=True, slots=True)
class Missing:
    """One of `expected_keys` has no pod. One may still arrive."""

    key: str


@dataclass(frozen=True, slots=True)
class Synced:
    """The watch has caught up, at its start or after a reconnection."""


@dataclass(frozen=True, slots=True)
class Health:
    """States may be out of date, for the reason in `problem`; or they are current again."""

    live: bool
    problem: str = ""


Event = Updated | Ended | Amended | Removed | Missing | Synced | Health
