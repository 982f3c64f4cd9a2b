"""The Python peer: the watch of Airflow's KubernetesExecutor, without its queue and its logging.

Usage: watcher.py PODS DELETIONS. It prints the same lines as clientgo/main.go.
"""

import json
import sys
from collections.abc import Iterator
from typing import Any

from kubernetes import client, config, watch


def pod_events(api: client.CoreV1Api) -> Iterator[dict[str, Any]]:
    version = "0"
    while True:
        for event in watch.Watch().stream(
            api.list_pod_for_all_namespaces,
            label_selector="airflow-worker=42,airflow_executor_done!=True",
            resource_version=version,
            timeout_seconds=3600,
        ):
            version = event["object"].metadata.resource_version
            yield event


def main(pods: int, deletions: int) -> None:
    config.load_kube_config()
    api = client.CoreV1Api()
    print("started", flush=True)
    endings = {}
    for count, event in enumerate(pod_events(api), start=1):
        pod = event["object"]
        for status in pod.status.container_statuses or []:
            if status.name == "base" and status.state.terminated:
                endings[pod.metadata.name] = status.state.terminated.exit_code
        if count == pods:
            print("synced", count, flush=True)
        if event["type"] == "DELETED":
            deletions -= 1
            if deletions == 0:
                print("ended", json.dumps(endings), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
