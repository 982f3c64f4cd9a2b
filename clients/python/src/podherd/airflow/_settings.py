"""The `[podherd]` section of Airflow's configuration."""

from dataclasses import dataclass
from typing import Any

from airflow.exceptions import AirflowConfigException

from podherd import Client, ConfigurationError

SECTION = "podherd"


@dataclass(frozen=True)
class Settings:
    client: Client
    sidecar_timeout: int

    @classmethod
    def read(cls, conf: Any) -> "Settings":
        """`conf` is the executor's own, which knows its team."""

        def text(key: str) -> str:
            return conf.get(SECTION, key, fallback="") or ""

        def flag(key: str) -> bool:
            return bool(text(key) and conf.getboolean(SECTION, key))

        if not text("address"):
            raise AirflowConfigException(f"[{SECTION}] address must be set to podherd's HOST:PORT")
        sidecar_timeout = conf.getint(SECTION, "sidecar_timeout") if text("sidecar_timeout") else 30
        if sidecar_timeout < 1:
            raise AirflowConfigException(f"[{SECTION}] sidecar_timeout must be at least 1 second")
        try:
            client = Client(
                text("address"),
                cluster=text("cluster"),
                tls=flag("tls"),
                ca_file=text("ca_file"),
                cert_file=text("cert_file"),
                key_file=text("key_file"),
                token_file=text("token_file"),
                allow_plaintext_token=flag("allow_plaintext_token"),
            )
        except ConfigurationError as error:
            raise AirflowConfigException(f"[{SECTION}] {error}") from error
        return cls(client, sidecar_timeout)
