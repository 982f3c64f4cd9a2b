"""An Airflow DAG whose tasks, and whose deadline's callback, run in the executor's pods."""

from datetime import timedelta

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG, DeadlineAlert, DeadlineReference, SyncCallback
from common import CALLBACKS, FILES, INTERRUPTED, deadline_missed

callback = SyncCallback(deadline_missed, executor="KubernetesExecutor")
deadline = DeadlineAlert(DeadlineReference.DAGRUN_QUEUED_AT, timedelta(seconds=1), callback)

with DAG("workers", default_args=CALLBACKS, deadline=deadline):
    for name in ("worker_evicted", "worker_marked"):
        env = {"FILES": FILES, "CODE": "1"}
        BashOperator(task_id=name, executor="KubernetesExecutor", bash_command=INTERRUPTED, env=env, append_env=True)
