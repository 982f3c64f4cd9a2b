"""A verdict in words, for the DAG's owner."""

from podherd import v1

_FAULTS = {
    v1.FAULT_USER: "the task's own fault",
    v1.FAULT_INFRASTRUCTURE: "the infrastructure's fault",
    v1.FAULT_UNKNOWN: "nothing says whose fault",
}


def describe(task: v1.Task) -> str:
    state = v1.TaskState.Name(task.state).removeprefix("TASK_STATE_")
    facts = [_FAULTS[task.fault]] if task.fault in _FAULTS else []
    if task.HasField("exit_code"):
        facts.append(f"exit code {task.exit_code}")
    if task.node.name:
        facts.append(f"node {task.node.name}")
    details = f" ({', '.join(facts)})" if facts else ""
    return printable(f"Pod {task.namespace}/{task.pod_name} ended {state}, {task.reason}: {task.message}{details}")


def printable(line: str) -> str:
    """Spells out control characters, so that a pod's text can neither forge a log line nor drive a terminal."""
    return "".join(each if each.isprintable() or each == "\t" else repr(each)[1:-1] for each in line)
