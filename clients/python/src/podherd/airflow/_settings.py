"""The `[podherd]` section of Airflow's configuration, and what a task or a DAG sets over it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from typing import Any

from airflow.exceptions import AirflowConfigException

from podherd import Client, ConfigurationError, aio
from podherd._endpoint import Endpoint, Security

log = logging.getLogger("airflow.podherd")

# Also the key in a task's `executor_config`.
SECTION = "podherd"
# A podherd that takes longer to answer counts as down.
CALL_TIMEOUT = 5.0


class Mode(Enum):
    ENFORCE = "enforce"
    OBSERVE = "observe"
    OFF = "off"

    @classmethod
    def configured(cls, conf: Any) -> "Mode":
        return _mode(conf.get(SECTION, "mode", fallback="") or "enforce", f"[{SECTION}] mode")

    @classmethod
    def read(cls, conf: Any, executor_config: Any = None) -> "Mode":
        """A task's own mode counts, unless podherd is off for the whole installation, or its mode is unknown."""
        try:
            mode = cls.configured(conf)
        except AirflowConfigException as error:
            _warn_once(f"Airflow runs as stock, without podherd: {error}")
            return cls.OFF
        return mode if mode is cls.OFF else overrides(executor_config).get("mode", mode)


@dataclass(frozen=True)
class Settings:
    address: str
    cluster: str
    security: Security
    mode: Mode
    infrastructure_retries: int
    sidecar_timeout: int
    flush_timeout: int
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
            Mode.read(conf),
            infrastructure_retries=number("infrastructure_retries", 0, least=0),
            sidecar_timeout=number("sidecar_timeout", 30, least=1),
            flush_timeout=number("flush_timeout", 300, least=0),
            fallback_after=number("fallback_after", 0, least=0),
        )

    def for_task(self, executor_config: Any) -> "Settings":
        return replace(self, **overrides(executor_config))

    def client(self, timeout: float = CALL_TIMEOUT) -> Client:
        return Client(self.address, cluster=self.cluster, timeout=timeout, **self.security)

    def aio_client(self) -> aio.Client:
        options: dict[str, Any] = {"cluster": self.cluster, "timeout": CALL_TIMEOUT, **self.security}
        return aio.Client(self.address, one_connection=True, **options)


def applies_to(task: Any, conf: Any) -> bool:
    """Whether podherd is on and the task's settings are sound. A mistake raises only where podherd is to enforce."""
    if (mode := Mode.read(conf)) is Mode.OFF:
        return False
    executor_config = task.executor_config
    try:
        executor_config = with_dag_defaults(task)
        overrides(executor_config)
    except AirflowConfigException as error:
        if mode is Mode.ENFORCE and not _asks_to_observe(executor_config):
            raise
        log.warning("podherd leaves the task %s to stock Airflow: %s", task.task_id, error)
        return False
    return True


def _asks_to_observe(executor_config: Any) -> bool:
    try:
        return _mode(_section(executor_config).get("mode"), "mode") is Mode.OBSERVE
    except AirflowConfigException:
        return False


def overrides(executor_config: Any) -> dict[str, Any]:
    """The fields of `Settings` that a task's `executor_config` sets."""
    fields: dict[str, Any] = {}
    for key, value in _section(executor_config).items():
        place = f"executor_config[{SECTION!r}][{key!r}]"
        if key == "mode":
            fields[key] = _mode(value, place)
        elif key not in ("infrastructure_retries", "flush_timeout"):
            raise AirflowConfigException(
                f"{place} is unknown: a task can set mode, infrastructure_retries and flush_timeout"
            )
        elif type(value) is int and value >= 0:
            fields[key] = value
        else:
            raise AirflowConfigException(f"{place} must be a whole number of at least 0, not {value!r}")
    return fields


def with_dag_defaults(task: Any) -> Any:
    """The task's `executor_config`. Airflow drops the DAG's and its groups' where a task has its own."""
    defaults: dict[str, Any] = {}
    group = task.task_group
    while group is not None:
        defaults = {**_section(group.default_args.get("executor_config")), **defaults}
        group = group.parent_group
    if dag := task.get_dag():
        defaults = {**_section(dag.default_args.get("executor_config")), **defaults}
    if not defaults:
        return task.executor_config
    return {**(task.executor_config or {}), SECTION: {**defaults, **_section(task.executor_config)}}


def _section(executor_config: Any) -> Mapping[str, Any]:
    section = executor_config.get(SECTION, {}) if isinstance(executor_config, Mapping) else {}
    if not isinstance(section, Mapping):
        raise AirflowConfigException(f"executor_config[{SECTION!r}] must be a dict, such as {{'mode': 'off'}}")
    return section


def _mode(value: Any, place: str) -> Mode:
    try:
        return Mode(str(value).lower())
    except ValueError:
        raise AirflowConfigException(f"{place} must be enforce, observe or off, not {value!r}") from None


@cache
def _warn_once(line: str) -> None:
    log.warning("%s", line)
