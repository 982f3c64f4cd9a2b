"""What one of podherd's tasks means to Airflow."""

from collections.abc import Collection

from airflow.providers.cncf.kubernetes.executors.kubernetes_executor_types import FailureDetails

from podherd import is_failure, v1

_INIT_ROLES = (v1.CONTAINER_ROLE_INIT, v1.CONTAINER_ROLE_NATIVE_SIDECAR)
_CONTAINER_STATES = {
    v1.CONTAINER_STATE_WAITING: "waiting",
    v1.CONTAINER_STATE_RUNNING: "running",
    v1.CONTAINER_STATE_TERMINATED: "terminated",
}


def is_held(task: v1.Task) -> bool:
    """Whether a sidecar keeps the pod of an ended task alive."""
    return bool(lingering(task, v1.CONTAINER_ROLE_SIDECAR))


def has_working_helper(task: v1.Task, fatal_reasons: Collection[str]) -> bool:
    """For an ended task. A helper that can't start would be waited for in vain."""
    return any(
        helper.state != v1.CONTAINER_STATE_WAITING or helper.reason not in fatal_reasons
        for helper in lingering(task, v1.CONTAINER_ROLE_HELPER)
    )


def lingering(task: v1.Task, role: int) -> list[v1.Container]:
    """The containers of an ended task that still run or wait. A killed task's pod is on its way out anyway."""
    if task.pod_deleted or task.pod_phase in ("Succeeded", "Failed") or task.state == v1.TASK_STATE_KILLED:
        return []
    return [each for each in task.containers if each.role == role and each.state != v1.CONTAINER_STATE_TERMINATED]


def failure(task: v1.Task) -> FailureDetails | None:
    """For an ended task. None means that it succeeded, or was no longer needed."""
    if not is_failure(task):
        return None
    container = next((each for each in task.containers if each.name == task.reason_container), None)
    details = _details(task, container)
    if task.HasField("exit_code"):
        details["exit_code"] = task.exit_code
    # Airflow won't launch again after `Error`, which is also what the kubelet calls an evicted container's exit.
    if task.state != v1.TASK_STATE_FAILED:
        details["container_reason"] = task.reason
    return details


def fatal_start(task: v1.Task, fatal_reasons: Collection[str]) -> FailureDetails | None:
    """For an unfinished task: applies `worker_pod_pending_fatal_container_state_reasons`."""
    if task.pod_phase != "Pending" or task.state == v1.TASK_STATE_TERMINATING:
        return None
    for container in task.containers:
        if (
            container.role in (v1.CONTAINER_ROLE_MAIN, *_INIT_ROLES)
            and container.state == v1.CONTAINER_STATE_WAITING
            and container.reason in fatal_reasons
            and not _may_be_throttled(task, container)
        ):
            return _details(task, container) | {"pod_reason": container.reason}
    return None


def _may_be_throttled(task: v1.Task, container: v1.Container) -> bool:
    """The kubelet's own rate limit on pulls passes. Only the message tells, and a task has one container's."""
    if container.reason != "ErrImagePull":
        return False
    return container.name != task.reason_container or task.message.endswith(": pull QPS exceeded")


def _details(task: v1.Task, container: v1.Container | None) -> FailureDetails:
    details = FailureDetails(pod_status=task.pod_phase, pod_reason=task.reason, pod_message=task.message)
    if container:
        details["container_name"] = container.name
        details["container_type"] = "init" if container.role in _INIT_ROLES else "main"
        details["container_state"] = _CONTAINER_STATES.get(container.state)
        details["container_reason"] = container.reason
    return details
