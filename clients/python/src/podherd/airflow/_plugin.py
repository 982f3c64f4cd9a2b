"""The worker's part in the executor's infrastructure retries. Airflow finds it by the package's entry point.

On SIGTERM a worker can record its task's failure, and run the failure callback, before its pod has a verdict.
Where the executor could grant a retry, this has it record `up_for_retry` instead. The executor then settles it.
"""

import os
import signal
import sys
from typing import Any

from airflow.listeners import hookimpl
from airflow.plugins_manager import AirflowPlugin

# The executor sets it in the pods of tasks that have an infrastructure retry left.
MAY_RETRY_VARIABLE = "PODHERD_MAY_RETRY"


@hookimpl  # type: ignore[untyped-decorator]
def on_task_instance_running(task_instance: Any) -> None:
    airflows_handler = signal.getsignal(signal.SIGTERM)
    if not callable(airflows_handler):
        return

    def on_sigterm(number: int, frame: Any) -> None:
        if from_server := getattr(task_instance, "_ti_context_from_server", None):
            from_server.should_retry = True
        else:  # Airflow 2
            task_instance.is_eligible_to_retry = lambda: True
        airflows_handler(number, frame)

    signal.signal(signal.SIGTERM, on_sigterm)


class PodherdPlugin(AirflowPlugin):  # type: ignore[misc]
    name = "podherd"
    listeners = [sys.modules[__name__]] if os.environ.get(MAY_RETRY_VARIABLE) else []
