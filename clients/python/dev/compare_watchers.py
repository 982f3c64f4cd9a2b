"""Prints, as Markdown, what Airflow's watcher and podherd's executor report for each recorded pod ending.

    python compare_watchers.py PODHERD_BINARY TRACES_DIR

Airflow's side is the provider's own `KubernetesJobWatcher`. podherd's is `podherd explain`, which has the
server's rules, and the executor's reading of its output: with no verdict, Airflow's report stands.
The first report counts, as it does in Airflow.
"""

import csv
import json
import subprocess
import sys
from pathlib import Path
from queue import SimpleQueue
from unittest.mock import Mock

from airflow.providers.cncf.kubernetes.executors.kubernetes_executor_utils import KubernetesJobWatcher
from airflow.providers.cncf.kubernetes.kube_config import KubeConfig
from google.protobuf import json_format
from kubernetes.watch import Watch

import podherd
from podherd.airflow import _outcomes

# The recordings are of plain pods, which lack these.
ANNOTATIONS = {"dag_id": "dag", "task_id": "task", "run_id": "run", "try_number": "1"}
NOTHING, SUCCESS, FAILURE = "nothing", "success", "failure"
# On a pod that can't start. It has no verdict at that time.
GIVES_UP = "gives up"


def by_airflow(lines: list[str], config: KubeConfig) -> dict[str, str]:
    queue = SimpleQueue()
    watcher = KubernetesJobWatcher("batch", queue, "0", "1", config)
    watcher._log = Mock()
    reports = {}
    for line in lines:
        if json.loads(line)["object"]["kind"] != "Pod":
            continue
        event = Watch().unmarshal_event(line, "V1Pod")
        pod = event["object"]
        pod.metadata.labels = pod.metadata.labels or {}
        watcher.process_status(pod.metadata.name, "batch", pod.status.phase, ANNOTATIONS, "0", event)
        report = NOTHING if queue.empty() else {None: SUCCESS, "failed": FAILURE}[queue.get().state]
        if report == FAILURE and pod.status.phase == "Pending":
            report = GIVES_UP
        if reports.get(pod.metadata.uid, NOTHING) == NOTHING:
            reports[pod.metadata.uid] = report
    return reports


def explain(binary: str, lines: list[str]) -> dict[str, podherd.Task]:
    output = subprocess.check_output([binary, "explain", "-o", "json", "-"], input="\n".join(lines), text=True)
    tasks = [json_format.Parse(line, podherd.Task()) for line in output.splitlines()]
    return {task.uid: task for task in tasks}


def by_podherd(binary: str, lines: list[str], uid: str, airflow: str) -> tuple[str, str]:
    task = explain(binary, lines)[uid]
    if airflow == GIVES_UP or not _outcomes.is_verdict(task):
        return airflow, ""
    failure = _outcomes.failure(task)
    return (FAILURE, failure["pod_reason"]) if failure else (SUCCESS, "")


def compare(binary: str, traces: Path) -> str:
    config = KubeConfig()
    with (traces / "expected.tsv").open() as file:
        expected = list(csv.DictReader(file, delimiter="\t"))
    rows = []
    for trace in dict.fromkeys(row["trace"] for row in expected):
        lines = (traces / f"{trace}.jsonl").read_text().splitlines()
        endings = [row["how the pod was ended"] for row in expected if row["trace"] == trace]
        for ending, (uid, airflow) in zip(endings, by_airflow(lines, config).items(), strict=True):
            report, reason = by_podherd(binary, lines, uid, airflow)
            if report != airflow:
                rows.append(f"| `{trace}` | {ending} | {airflow} | {report}{reason and f', `{reason}`'} |")
    summary = f"The two agree on {len(expected) - len(rows)} of {len(expected)} pods, and differ on these:"
    header = ["| recording | what happened | Airflow's watcher | with podherd |", "|---|---|---|---|"]
    return "\n".join([summary, "", *header, *rows])


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(compare(sys.argv[1], Path(sys.argv[2])))
