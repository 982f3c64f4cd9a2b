"""Adding a line to the log of a try whose worker is gone."""

import logging
from datetime import datetime, timezone
from typing import Any

from airflow.configuration import conf
from airflow.providers.cncf.kubernetes.version_compat import AIRFLOW_V_3_0_PLUS
from airflow.utils.log.file_task_handler import FileTaskHandler


def append(ti: Any, line: str) -> None:
    """Airflow serves every file whose name begins with that of the worker's log, merged by time."""
    handler = FileTaskHandler(conf.get("logging", "base_log_folder"))
    handler.set_context(ti, identifier="podherd")
    try:
        time = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
        handler.emit(logging.makeLogRecord({"msg": f"[{time}] {{podherd}} ERROR - {line}"}))
    finally:
        handler.close()
    if AIRFLOW_V_3_0_PLUS and conf.getboolean("logging", "remote_logging"):
        from airflow.sdk.log import load_remote_log_handler

        if remote := load_remote_log_handler():
            remote.upload(handler.handler.baseFilename, ti)
