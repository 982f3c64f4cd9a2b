"""Times podherd's Python client, and prints a measure's name and one sample on each line.

Usage: clients.py ADDRESS TASKS NAMESPACE ENDED_POD ENDED_JOB
"""

import asyncio
import os
import sys
import time
from collections.abc import Callable
from contextlib import aclosing
from itertools import islice, takewhile

import kubernetes
import podherd

from watcher import pod_events

MAX_SAMPLES, ENOUGH_SECONDS = 50, 1.5
# The Kubernetes client would take half a minute over 10,000.
MAX_PEER_PODS = 1000


def sample(name: str, call: Callable[[], object], expected: object, scale: float) -> None:
    """Prints the seconds of each call, times `scale`."""
    deadline = time.monotonic() + ENOUGH_SECONDS
    for _ in range(MAX_SAMPLES):
        began = time.perf_counter()
        result = call()
        print(f"{name}: {(time.perf_counter() - began) * scale}")
        if result != expected:
            sys.exit(f"{name} gave {result}, not {expected}")
        if time.monotonic() > deadline:
            return


def count_watched(client: podherd.Client) -> int:
    with client.watch() as watch:
        return sum(1 for _ in takewhile(lambda event: not isinstance(event, podherd.Synced), watch))


async def count_watched_with_asyncio(address: str) -> int:
    count = 0
    async with podherd.aio.Client(address) as client, aclosing(client.watch()) as watch:
        while not isinstance(await anext(watch), podherd.Synced):
            count += 1
    return count


def main(address: str, tasks: int, namespace: str, pod: str, job: str) -> None:
    client = podherd.Client(address)
    microseconds_a_task, milliseconds = 1e6 / tasks, 1e3
    sample("`list_tasks`", lambda: sum(1 for _ in client.list_tasks()), tasks, microseconds_a_task)
    sample("watch", lambda: count_watched(client), tasks, microseconds_a_task)
    sample("asyncio watch", lambda: asyncio.run(count_watched_with_asyncio(address)), tasks, microseconds_a_task)

    task = client.get_task(namespace=namespace, pod_name=pod).task
    sample("`wait_for` by name", lambda: client.wait_for(pod_name=pod, namespace=namespace).uid, task.uid, milliseconds)
    sample("job", lambda: client.wait_for_job(job, namespace=namespace).name, job, milliseconds)
    sample("key", lambda: client.wait_for(task.key, namespace=namespace).uid, task.uid, milliseconds)

    api = kubernetes.client.CoreV1Api(kubernetes.config.new_client_from_config(os.environ["PODHERD_TEST_KUBECONFIG"]))
    pods = min(tasks, MAX_PEER_PODS)
    sample("the Kubernetes client's watch", lambda: sum(1 for _ in islice(pod_events(api), pods)), pods, 1e6 / pods)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])
