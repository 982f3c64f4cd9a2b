"""The worker's part in the executor's infrastructure retries. Airflow finds it by the package's entry point.

Before Airflow 3.4, a worker passes SIGTERM on to its task. That can record a failure, and run the failure callback,
before the pod has a verdict.
Where the executor could grant a retry, this has it record `up_for_retry` instead. The executor then settles it.
"""

import os
import signal
import sys
from typing import Any

from airflow.listeners import hookimpl
from airflow.plugins_manager import AirflowPlugin

from podherd.airflow import _private

# The executor sets it in the pods of tasks that have an infrastructure retry left.
MAY_RETRY_VARIABLE = "PODHERD_MAY_RETRY"


@hookimpl  # type: ignore[untyped-decorator]
def on_task_instance_running(task_instance: Any) -> None:
    airflows_handler = signal.getsignal(signal.SIGTERM)
    if not callable(airflows_handler):
        return

    def on_sigterm(number: int, frame: Any) -> None:
        _private.retry_on_failure_if(task_instance, lambda: is_still_running(task_instance))
        airflows_handler(number, frame)

    signal.signal(signal.SIGTERM, on_sigterm)


def is_still_running(ti: Any) -> bool:
    """After a SIGTERM: false if that came of clearing the task or setting its state, and not from the cluster."""
    if not hasattr(ti, "get_task_states"):  # Airflow 2, which has just read the row.
        return bool(ti.state == "running")
    try:
        states = ti.get_task_states(ti.dag_id, map_index=ti.map_index, task_ids=[ti.task_id], run_ids=[ti.run_id])
        return "running" in states[ti.run_id].values()
    except Exception:
        return False


class PodherdPlugin(AirflowPlugin):  # type: ignore[misc]
    name = "podherd"
    listeners = [sys.modules[__name__]] if os.environ.get(MAY_RETRY_VARIABLE) else []
