"""A client for podherd, which handles pod lifecycles for batch schedulers.

`Client` blocks; `podherd.aio.Client` is the same for asyncio. The messages are in `podherd.v1`.
"""

from podherd import aio, keys, v1
from podherd._client import Client
from podherd._errors import (
    Aborted,
    ConfigurationError,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
)
from podherd._events import Amended, Ended, Event, Health, Missing, Removed, Synced, Updated, has_ended
from podherd._watch import Watch
from podherd.v1 import Task

__all__ = [
    "Aborted",
    "Amended",
    "Client",
    "ConfigurationError",
    "DeadlineExceeded",
    "Ended",
    "Error",
    "Event",
    "FailedPrecondition",
    "Health",
    "InvalidArgument",
    "Missing",
    "NotFound",
    "PermissionDenied",
    "Removed",
    "ResourceExhausted",
    "Synced",
    "Task",
    "Unauthenticated",
    "Unavailable",
    "Updated",
    "Watch",
    "aio",
    "has_ended",
    "keys",
    "v1",
]
