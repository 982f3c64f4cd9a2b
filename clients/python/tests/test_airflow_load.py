"""What fifty deferred operators ask of the real API server, by its own metrics. One event loop plays the triggerer."""

import asyncio
import re
import subprocess
from unittest.mock import Mock

import psutil
from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.providers.common.compat.sdk import TaskDeferred

from podherd.airflow import PodherdKubernetesPodOperator
from support.cluster import running
from support.operators import arguments

OPERATORS = 50
SECONDS = 10


def pod_reads(space):
    command = ["kubectl", "--kubeconfig", space.kubeconfig, "get", "--raw", "/metrics"]
    metrics = subprocess.check_output(command, text=True)
    counts = re.findall(r'^apiserver_request_total\{.*resource="pods".*verb="(?:GET|LIST)".*\} (\d+)$', metrics, re.M)
    return sum(map(int, counts))


def defer(kind, space, number):
    options = arguments(space, deferrable=True, config_file=space.kubeconfig)
    del options["poll_interval"]
    operator = kind(**options)
    ti = Mock(dag_id="sales", task_id="load", run_id=kind.__name__, map_index=number, try_number=1, stats_tags={})
    try:
        operator.execute({"ti": ti, "run_id": ti.run_id, "dag": None})
    except TaskDeferred as deferred:
        space.report(operator.pod.metadata.name, "Running", {"base": running()})
        return deferred.trigger
    raise AssertionError("the operator did not defer")


async def measure(kind, space, server):
    """The pod reads while they all wait, and the connections to podherd."""
    triggers = [defer(kind, space, number) for number in range(OPERATORS)]
    waits = [asyncio.ensure_future(anext(trigger.run())) for trigger in triggers]
    await asyncio.sleep(SECONDS / 2)
    before = pod_reads(space)
    await asyncio.sleep(SECONDS)
    reads = pod_reads(space) - before
    connections = [each for each in psutil.Process().net_connections() if each.raddr]
    to_podherd = sum(server.address.endswith(f":{each.raddr.port}") for each in connections)

    assert not any(wait.done() for wait in waits)
    for trigger in triggers:
        space.finish(trigger.pod_name)
    assert {event.payload["status"] for event in await asyncio.gather(*waits)} == {"success"}
    for trigger in triggers:
        await trigger.cleanup()
    return reads, to_podherd


def test_deferred_operators_read_no_pods_and_share_one_connection(space, server, monkeypatch):
    monkeypatch.setenv("AIRFLOW__PODHERD__ADDRESS", server.address)
    stock, _ = asyncio.run(measure(KubernetesPodOperator, space, server))
    ours, connections = asyncio.run(measure(PodherdKubernetesPodOperator, space, server))
    print(f"pod reads by {OPERATORS} deferred operators in {SECONDS} s: {ours}, and {stock} by the provider's")
    assert (ours, connections) == (0, 1)
    assert stock > 0
