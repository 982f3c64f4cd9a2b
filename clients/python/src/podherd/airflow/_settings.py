"""The `[podherd]` section of Airflow's configuration."""

from dataclasses import dataclass
from typing import Any

from airflow.exceptions import AirflowConfigException

from podherd import Client, ConfigurationError, aio
from podherd._endpoint import Endpoint, Security

SECTION = "podherd"
# A podherd that takes longer to answer counts as unreachable.
_CALL_TIMEOUT = 10


@dataclass(frozen=True)
class Settings:
    address: str
    cluster: str
    security: Security
    sidecar_timeout: int
    infrastructure_retries: int
    fallback_after: int

    @classmethod
    def read(cls, conf: Any) -> "Settings":
        """For an executor, `conf` is its own, which knows its team."""

        def text(key: str) -> str:
            return conf.get(SECTION, key, fallback="") or ""

        def flag(key: str) -> bool:
            return bool(text(key) and conf.getboolean(SECTION, key))

        def number(key: str, default: int, least: int) -> int:
            value: int = conf.getint(SECTION, key) if text(key) else default
            if value < least:
                raise AirflowConfigException(f"[{SECTION}] {key} must be at least {least}")
            return value

        if not text("address"):
            raise AirflowConfigException(f"[{SECTION}] address must be set to podherd's HOST:PORT")
        security = Security(
            tls=flag("tls"),
            ca_file=text("ca_file"),
            cert_file=text("cert_file"),
            key_file=text("key_file"),
            token_file=text("token_file"),
            allow_plaintext_token=flag("allow_plaintext_token"),
        )
        try:
            Endpoint(text("address"), **security)
        except ConfigurationError as error:
            raise AirflowConfigException(f"[{SECTION}] {error}") from error
        return cls(
            text("address"),
            text("cluster"),
            security,
            sidecar_timeout=number("sidecar_timeout", 30, least=1),
            infrastructure_retries=number("infrastructure_retries", 0, least=0),
            fallback_after=number("fallback_after", 60, least=0),
        )

    def client(self) -> Client:
        return Client(self.address, cluster=self.cluster, timeout=_CALL_TIMEOUT, **self.security)

    def aio_client(self) -> aio.Client:
        options: dict[str, Any] = {"cluster": self.cluster, "timeout": _CALL_TIMEOUT, **self.security}
        return aio.Client(self.address, one_connection=True, **options)
