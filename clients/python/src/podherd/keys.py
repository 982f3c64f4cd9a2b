"""The keys of the built-in profiles. Where the key is a single label or the pod's name, use that as it is."""

import hashlib
import re


def airflow_executor(dag_id: str, task_id: str, run_id: str, try_number: int, map_index: int = -1) -> str:
    """For a worker pod of the KubernetesExecutor. A `TaskInstanceKey` unpacks into these arguments."""
    return f"{dag_id}/{task_id}/{run_id}/{try_number}/{map_index}"


def airflow_pod_operator(dag_id: str, task_id: str, run_id: str, try_number: int, map_index: int = -1) -> str:
    """For a pod of the KubernetesPodOperator, from the IDs as Airflow has them, before it makes labels of them."""
    return airflow_executor(_as_label(dag_id), _as_label(task_id), _as_label(run_id), try_number, map_index)


def spark(app_id: str, executor_id: int | str | None = None) -> str:
    """For a driver, or with `executor_id` for one of its executors."""
    return app_id if executor_id is None else f"{app_id}/{executor_id}"


def flyte(run: str, action: str, attempt: int) -> str:
    """For Flyte 2. In Flyte 1 the key is the pod's name."""
    return f"{run}/{action}/{attempt}"


def job(uid: str, index: int | None = None) -> str:
    """For the pods of a Job, or of one completion index. Each is one try: `wait_for_job` gives the Job's result."""
    return uid if index is None else f"{uid}/{index}"


def _as_label(value: str) -> str:
    """Airflow keeps a valid label value. Of any other it keeps 53 valid characters, and adds a hash."""
    valid = re.sub(r"[^\w.-]", "", value, flags=re.ASCII).strip("_.-")
    if valid == value and len(value) <= 63:
        return value
    return f"{valid[:53]}-{hashlib.md5(value.encode(), usedforsecurity=False).hexdigest()[:9]}"
