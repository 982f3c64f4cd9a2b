"""What one of podherd's tasks means to Airflow. It does no I/O."""

from typing import Any

from podherd import has_ended, is_failure, v1

# The operator stops this one itself, once it has read the XCom.
_XCOM_SIDECAR = "airflow-xcom-sidecar"
_INIT_ROLES = (v1.CONTAINER_ROLE_INIT, v1.CONTAINER_ROLE_NATIVE_SIDECAR)
_CONTAINER_STATES = {
    v1.CONTAINER_STATE_WAITING: "waiting",
    v1.CONTAINER_STATE_RUNNING: "running",
    v1.CONTAINER_STATE_TERMINATED: "terminated",
}


def is_verdict(work: v1.Task | v1.Job) -> bool:
    """`LOST` says only that podherd did not see the ending. Airflow may have."""
    return has_ended(work) and work.state != v1.TASK_STATE_LOST


def was_cut_short(verdict: v1.Task) -> bool:
    """Whether the pod ended other than by its main container's own exit."""
    return not (verdict.started and verdict.state in (v1.TASK_STATE_SUCCEEDED, v1.TASK_STATE_FAILED))


def lingering(task: v1.Task) -> list[v1.Container]:
    """The sidecars and helpers that keep an ended task's pod alive. A killed task's pod is on its way out anyway."""
    is_over = task.pod_deleted or task.pod_phase in ("Succeeded", "Failed") or task.state == v1.TASK_STATE_KILLED
    if is_over or not is_verdict(task):
        return []
    others = (each for each in task.containers if each.role in (v1.CONTAINER_ROLE_SIDECAR, v1.CONTAINER_ROLE_HELPER))
    return [each for each in others if each.state != v1.CONTAINER_STATE_TERMINATED]


def has_working_helper(task: v1.Task) -> bool:
    helpers = (each for each in lingering(task) if each.role == v1.CONTAINER_ROLE_HELPER)
    return any(each.name != _XCOM_SIDECAR and each.state == v1.CONTAINER_STATE_RUNNING for each in helpers)


def failure(task: v1.Task) -> dict[str, Any] | None:
    """An ended task as the provider's `FailureDetails`. None means that it succeeded, or was no longer needed."""
    if not is_failure(task):
        return None
    details: dict[str, Any] = {"pod_status": task.pod_phase, "pod_reason": task.reason, "pod_message": task.message}
    if container := next((each for each in task.containers if each.name == task.reason_container), None):
        details["container_name"] = container.name
        details["container_type"] = "init" if container.role in _INIT_ROLES else "main"
        details["container_state"] = _CONTAINER_STATES.get(container.state)
        details["container_reason"] = container.reason
    if task.HasField("exit_code"):
        details["exit_code"] = task.exit_code
    # Airflow won't launch again after `Error`, which is also what the kubelet calls an evicted container's exit.
    if task.state != v1.TASK_STATE_FAILED:
        details["container_reason"] = task.reason
    return details
