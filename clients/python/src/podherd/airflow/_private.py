"""All that this package takes from Airflow and its provider that they do not promise to keep.

Each part has a check of its names against what is installed. After a mismatch, the part is left to stock Airflow.
Airflow is imported only inside functions, since a worker must not load the executor or the database's models.
"""

import inspect
import logging
from collections.abc import Callable, Iterator
from functools import cache, reduce
from importlib import import_module
from typing import Any

log = logging.getLogger("airflow.podherd")

_PROVIDER = "airflow.providers.cncf.kubernetes"
_TYPES = f"{_PROVIDER}.executors.kubernetes_executor_types"
_EXECUTOR = f"{_PROVIDER}.executors.kubernetes_executor:KubernetesExecutor"
_OPERATOR = f"{_PROVIDER}.operators.pod:KubernetesPodOperator"
_JOB_OPERATOR = f"{_PROVIDER}.operators.job:KubernetesJobOperator"
_TRIGGER = f"{_PROVIDER}.triggers.pod:KubernetesPodTrigger"
_TASK_INSTANCE = "airflow.models.taskinstance:TaskInstance"

# The states of a result that only frees its slot, and of one that only has its pod cleaned up.
ADOPTED = "adopted"
COMPLETED = "completed"
WORKER_LABEL = "airflow-worker"
WORKERS_SELECTOR = "kubernetes_executor=True,airflow_executor_done!=True,!airflow_pod_revoked"
_DEADLINE_KEY = "_execution_deadline"

# Each name, with words that its source must have: parameters, attributes, keys, and the calls that podherd hooks.
_Names = dict[str, tuple[str, ...]]

_OPERATOR_NAMES: _Names = {
    f"{_OPERATOR}.execute_sync": ("self.await_pod_completion(", "self.is_istio_enabled("),
    f"{_OPERATOR}.execute_async": ("self.get_or_create_pod(",),
    f"{_OPERATOR}.trigger_reentry": ("event",),
    f"{_OPERATOR}.cleanup": ("remote_pod", "self.is_istio_enabled("),
    f"{_OPERATOR}.patch_already_checked": ("reraise",),
    f"{_JOB_OPERATOR}.execute": ("self.create_job(", "self.job "),
    f"{_JOB_OPERATOR}.execute_complete": ('"job"',),
    f"{_TRIGGER}._wait_for_container_completion": (_DEADLINE_KEY, "self.poll_interval"),
}

_EXECUTOR_NAMES: _Names = {
    f"{_EXECUTOR}._change_state": ("results", "ADOPTED", "self.pod_launch_attempts", "self.running"),
    f"{_EXECUTOR}._list_pods": ("query_kwargs",),
    f"{_EXECUTOR}.sync": ("self.result_queue", "self._change_state("),
    f"{_EXECUTOR}.start": ("self.scheduler_job_id", "self.kube_config"),
    f"{_TYPES}:KubernetesResults": ("key", "state", "pod_name", "namespace", "resource_version", "failure_details"),
    f"{_TYPES}:": (f'"{ADOPTED}"', '"airflow_executor_done"', '"airflow_pod_revoked"'),
    f"{_TASK_INSTANCE}.clear_next_method_args": (),
}

_AIRFLOW_2_NAMES: _Names = {
    "airflow.models.taskinstancehistory:TaskInstanceHistory.record_ti": ("session",),
    f"{_TASK_INSTANCE}.is_eligible_to_retry": (),
}

_AIRFLOW_3_NAMES: _Names = {
    f"{_TASK_INSTANCE}.prepare_db_for_next_try": ("session",),
    "airflow.sdk.execution_time.task_runner:": ("_ti_context_from_server.should_retry",),
}

_AIRFLOW_3_4_NAMES: _Names = {
    f"{_TASK_INSTANCE}.archive": ("self.working_set",),
    "airflow.executors.workloads.types:TaskInstanceUuid": ("id: UUID",),
}


@cache
def fits_operators() -> bool:
    return _fits(_OPERATOR_NAMES)


@cache
def fits_executor() -> bool:
    """It also checks the operators' names, since a scheduler's log is where a team looks after an upgrade."""
    from airflow import __version__

    version = tuple(map(int, __version__.split(".")[:2]))
    names = _OPERATOR_NAMES | _EXECUTOR_NAMES | (_AIRFLOW_3_NAMES if version >= (3, 0) else _AIRFLOW_2_NAMES)
    return _fits(names | (_AIRFLOW_3_4_NAMES if version >= (3, 4) else {}))


def _fits(names: _Names) -> bool:
    from airflow.providers.common.compat.sdk import Stats

    if missing := list(_mismatches(names)):
        log.warning("podherd does not fit the installed Airflow, which runs as stock. It lacks %s", "; ".join(missing))
        Stats.incr("podherd.mismatches")
    return not missing


def _mismatches(names: _Names) -> Iterator[str]:
    for name, words in names.items():
        try:
            source = inspect.getsource(_resolve(name))
        except (ImportError, AttributeError, OSError, TypeError):
            yield name
        else:
            yield from (f"{word} in {name}" for word in words if word not in source)


def _resolve(name: str) -> Any:
    module, _, path = name.partition(":")
    return reduce(getattr, filter(None, path.split(".")), import_module(module))


class ExecutorHooks:
    """Goes before KubernetesExecutor among the base classes."""

    pod_launch_attempts: dict[Any, Any]

    def take_result(self, result: Any, give: Callable[[Any], None]) -> None:
        """`give` is what the provider does with a pod's result: it cleans up, frees the slot and tells Airflow."""
        raise NotImplementedError

    def order_pods(self, pods: list[Any]) -> list[Any]:
        raise NotImplementedError

    def rule_out_launch_retry(self, key: Any) -> None:
        self.pod_launch_attempts.pop(key, None)

    def _change_state(self, results: Any, **others: Any) -> None:
        provider: Any = super()
        self.take_result(results, lambda result: provider._change_state(result, **others))

    def _list_pods(self, *args: Any, **kwargs: Any) -> list[Any]:
        provider: Any = super()
        return self.order_pods(provider._list_pods(*args, **kwargs))


def new_result(key: Any, state: str | None, namespace: str, pod_name: str) -> Any:
    fields = {"resource_version": "0", "failure_details": None}
    return _resolve(f"{_TYPES}:KubernetesResults")(
        key=key, state=state, pod_name=pod_name, namespace=namespace, **fields
    )


class TriggerHooks:
    """Goes before KubernetesPodTrigger among the base classes."""

    trigger_kwargs: dict[str, Any]

    async def wait_for_end(self, poll: Callable[[], Any]) -> Any:
        """`poll` is the provider's wait for a pod that has started."""
        raise NotImplementedError

    @property
    def execution_deadline(self) -> float | None:
        return self.trigger_kwargs.get(_DEADLINE_KEY)

    async def _wait_for_container_completion(self) -> Any:
        provider: Any = super()
        return await self.wait_for_end(provider._wait_for_container_completion)


def is_trigger_failure_by_404(next_method: str, next_kwargs: dict[str, Any] | None) -> bool:
    """Whether a task resumes since its trigger did not find an object. Airflow passes on only the traceback's text."""
    traceback = (next_kwargs or {}).get("traceback") if next_method == "__fail__" else None
    return any("(404)" in line for line in traceback or ())


def archive_try(ti: Any, session: Any) -> Any:
    """Moves a try into the history. Returns the next try's row, which from Airflow 3.4 is a new one."""
    if hasattr(ti, "prepare_db_for_next_try"):
        return ti.prepare_db_for_next_try(session) or ti
    _resolve("airflow.models.taskinstancehistory:TaskInstanceHistory").record_ti(ti, session=session)
    return ti


def is_archived(ti: Any) -> bool:
    return not getattr(ti, "working_set", True)


def place_in_run(ti: Any) -> dict[str, Any]:
    """The columns that all of a task instance's tries share. From Airflow 3.4, a loop's rounds differ by region."""
    columns = ("dag_id", "task_id", "run_id", "map_index", "region_id")
    return {column: getattr(ti, column) for column in columns if hasattr(ti, column)}


def retry_on_failure_if(task_instance: Any, is_due: Callable[[], bool]) -> None:
    """In a worker: has the task's failure recorded as `up_for_retry`, if `is_due` says so at that time."""

    class Answer:
        def __bool__(self) -> bool:
            return is_due()

    if from_server := getattr(task_instance, "_ti_context_from_server", None):
        if from_server.should_retry is False:
            from_server.should_retry = Answer()
    elif is_eligible := getattr(task_instance, "is_eligible_to_retry", None):  # Airflow 2
        task_instance.is_eligible_to_retry = lambda: is_eligible() or is_due()
