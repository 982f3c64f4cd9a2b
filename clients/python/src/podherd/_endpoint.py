"""Where podherd is, and how to prove who calls."""

import ipaddress
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypedDict, TypeVar

import grpc

from podherd import _fork
from podherd._errors import ConfigurationError

DEFAULT_ADDRESS = "127.0.0.1:50051"

File = str | os.PathLike[str]
Options = list[tuple[str, int]]
ChannelT = TypeVar("ChannelT")


class Security(TypedDict, total=False):
    tls: bool
    ca_file: File | None
    cert_file: File | None
    key_file: File | None
    token_file: File | None
    allow_plaintext_token: bool


@dataclass(frozen=True)
class Endpoint:
    address: str
    tls: bool = False
    ca_file: File | None = None
    cert_file: File | None = None
    key_file: File | None = None
    token_file: File | None = None
    allow_plaintext_token: bool = False

    def __post_init__(self) -> None:
        if not self.address or self.address.startswith(("http://", "https://")):
            raise ConfigurationError(f"the address must be HOST:PORT, not {self.address!r}")
        if bool(self.cert_file) != bool(self.key_file):
            raise ConfigurationError("cert_file and key_file must be given together")
        if self.token_file and not (self.uses_tls or self.is_loopback or self.allow_plaintext_token):
            raise ConfigurationError(
                f"the token would travel to {self.address} in the clear; set ca_file or tls, "
                "or allow_plaintext_token where a mesh encrypts the connection"
            )
        self.metadata()
        self.pems()

    @property
    def uses_tls(self) -> bool:
        return bool(self.tls or self.ca_file or self.cert_file)

    @property
    def is_loopback(self) -> bool:
        host = re.sub(r":\d+$", "", self.address).strip("[]")
        try:
            return host == "localhost" or ipaddress.ip_address(host).is_loopback
        except ValueError:
            return False

    def metadata(self) -> tuple[tuple[str, str], ...]:
        """Read for every call, since the kubelet rotates a service account's token."""
        if not self.token_file:
            return ()
        token = _read("token_file", self.token_file).strip()
        if not re.fullmatch(rb"[!-~]+", token):
            raise ConfigurationError(f"token_file: {self.token_file} must hold one token and nothing else")
        return (("authorization", f"Bearer {token.decode()}"),)

    def pems(self) -> tuple[bytes | None, ...]:
        """In the order of `grpc.ssl_channel_credentials`."""
        files = {"ca_file": self.ca_file, "key_file": self.key_file, "cert_file": self.cert_file}
        return tuple(_read_pem(setting, file) if file else None for setting, file in files.items())

    def options(self) -> Options:
        return [
            # Otherwise a new channel could take over the dead connection that it is meant to replace.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.max_reconnect_backoff_ms", 2_000),
            ("grpc.keepalive_time_ms", 60_000),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.max_receive_message_length", 64 << 20),
            # A token that is meant for loopback must not leave through $http_proxy.
            ("grpc.enable_http_proxy", int(not self.is_loopback)),
        ]


class Channels(Generic[ChannelT]):
    """Opens an endpoint's channels, sync or asyncio."""

    def __init__(
        self,
        endpoint: Endpoint,
        plain: Callable[[str, Options], ChannelT],
        secure: Callable[[str, grpc.ChannelCredentials, Options], ChannelT],
    ) -> None:
        self.endpoint = endpoint
        self._plain = plain
        self._secure = secure
        self._shared: list[ChannelT] = []
        self._shared_pems: tuple[bytes | None, ...] | None = None
        self._pid = os.getpid()
        self.is_closed = False

    def open(self) -> ChannelT:
        """A channel with a connection of its own, which the caller closes."""
        endpoint = self.endpoint
        _fork.require_usable_grpc(is_asyncio=self._plain is grpc.aio.insecure_channel)
        _fork.keep_grpc_running(endpoint.address)
        with _fork.lock:
            if not endpoint.uses_tls:
                return _fork.owned(self._plain(endpoint.address, endpoint.options()))
            credentials = grpc.ssl_channel_credentials(*endpoint.pems())
            return _fork.owned(self._secure(endpoint.address, credentials, endpoint.options()))

    def shared(self) -> ChannelT:
        """Replaced when a certificate is renewed. The old one stays open for the calls that it carries."""
        self.require_open()
        self._forget_inherited()
        if (pems := self.endpoint.pems()) != self._shared_pems:
            self._shared.append(self.open())
            self._shared_pems = pems
        return self._shared[-1]

    def replace(self, channel: ChannelT) -> None:
        """Has `shared` open a new channel, unless it has done so since it gave this one."""
        if self._shared[-1:] == [channel]:
            self._shared_pems = None

    def require_open(self) -> None:
        if self.is_closed:
            raise ValueError("the client is closed")

    def close(self) -> list[ChannelT]:
        """Returns the shared channels, for the caller to close in its own way."""
        self.is_closed = True
        self._forget_inherited()
        channels, self._shared = self._shared, []
        return channels

    def _forget_inherited(self) -> None:
        if self._pid != os.getpid():
            self._pid, self._shared, self._shared_pems = os.getpid(), [], None


def _read(setting: str, file: File) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise ConfigurationError(f"{setting}: can't read {file}: {error.strerror}") from error


def _read_pem(setting: str, file: File) -> bytes:
    if b"-----BEGIN " not in (pem := _read(setting, file)):
        raise ConfigurationError(f"{setting}: {file} is not in PEM format")
    return pem
