"""A verdict in words and as an exception, for the DAG's owner."""

from airflow.providers.common.compat.sdk import AirflowException

from podherd import has_ended, v1

_FAULTS = {
    v1.FAULT_USER: "the task's own fault",
    v1.FAULT_INFRASTRUCTURE: "the infrastructure's fault",
    v1.FAULT_UNKNOWN: "nothing says whose fault",
}


class PodFailed(AirflowException):  # type: ignore[misc]
    """A pod did not succeed. Callbacks get it as `context["exception"]`."""

    # podherd's verdict, with `reason`, `fault`, `retryable` and `exit_code`. It is unfinished if the pod never started.
    task: v1.Task
    log_lines: list[str]


class JobFailed(AirflowException):  # type: ignore[misc]
    """A Job did not succeed. Callbacks get it as `context["exception"]`."""

    job: v1.Job


def describe(work: v1.Task | v1.Job) -> str:
    facts = [_FAULTS[work.fault]] if work.fault in _FAULTS else []
    if work.HasField("exit_code"):
        facts.append(f"exit code {work.exit_code}")
    if isinstance(work, v1.Job):
        subject = f"Job {work.namespace}/{work.name}"
    else:
        subject = f"Pod {work.namespace}/{work.pod_name}"
        if work.node.name:
            facts.append(f"node {work.node.name}")
    state = v1.TaskState.Name(work.state).removeprefix("TASK_STATE_")
    course = f"ended {state}" if has_ended(work) else f"did not start and is {state}"
    reason = f", {work.reason}: {work.message}" if work.reason else ""
    details = f" ({', '.join(facts)})" if facts else ""
    return printable(f"{subject} {course}{reason}{details}")


def printable(line: str) -> str:
    """Spells out control characters, so that a pod's text can neither forge a log line nor drive a terminal."""
    return "".join(each if each.isprintable() or each == "\t" else repr(each)[1:-1] for each in line)
