"""Typed errors, and their making from gRPC's."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2


class ConfigurationError(ValueError):
    """The client's own settings can't work, or a file that they name can't be read."""


class Error(Exception):
    """A failed call.

    `reason` is podherd's stable name for the cause, and is empty where podherd did not answer.
    `field` names the request field at fault, if one is.
    """

    code = grpc.StatusCode.UNKNOWN

    def __init__(self, message: str, reason: str = "", field: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.reason = reason
        self.field = field

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


class InvalidArgument(Error):
    code = grpc.StatusCode.INVALID_ARGUMENT


class NotFound(Error):
    code = grpc.StatusCode.NOT_FOUND


class NoLog(NotFound):
    """The task is known, but neither its kubelet nor podherd has a log of it."""


class FailedPrecondition(Error):
    code = grpc.StatusCode.FAILED_PRECONDITION


class Aborted(Error):
    code = grpc.StatusCode.ABORTED


class Unauthenticated(Error):
    code = grpc.StatusCode.UNAUTHENTICATED


class PermissionDenied(Error):
    code = grpc.StatusCode.PERMISSION_DENIED


class ResourceExhausted(Error):
    code = grpc.StatusCode.RESOURCE_EXHAUSTED


class DeadlineExceeded(Error):
    code = grpc.StatusCode.DEADLINE_EXCEEDED


class Unavailable(Error):
    code = grpc.StatusCode.UNAVAILABLE


_BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}

_TRANSIENT = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.ABORTED,
    # gRPC reports a broken connection or a proxy's reset as any of these.
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNKNOWN,
}


def is_transient(error: Error) -> bool:
    return error.code in _TRANSIENT


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as failure:
        raise _translate(failure) from None


def _translate(failure: Any) -> Error:
    info, bad_request = error_details_pb2.ErrorInfo(), error_details_pb2.BadRequest()
    trailers = dict(tuple(failure.trailing_metadata() or ()))
    with suppress(DecodeError):
        for detail in status_pb2.Status.FromString(trailers.get("grpc-status-details-bin", b"")).details:
            if not detail.Unpack(info):
                detail.Unpack(bad_request)
    field = next((violation.field for violation in bad_request.field_violations), "")
    kind = _BY_CODE.get(failure.code(), Error)
    if kind is NotFound and info.reason == "NO_LOG":
        kind = NoLog
    error = kind(failure.details() or "", info.reason, field)
    error.code = failure.code()
    return error
