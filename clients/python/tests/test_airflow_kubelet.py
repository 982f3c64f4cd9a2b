"""The Istio case on a real kubelet. The worker is busybox, and the proxy is the demo's stand-in."""

import os
from pathlib import Path

import pytest
import yaml

from support.airflow import update

DEMO_POD = Path(__file__).parents[3] / "scripts/lib/demo/task.yaml"


@pytest.mark.kubelet
def test_a_task_that_its_sidecar_holds_completes(airflow, space):
    image = os.environ["PODHERD_TEST_IMAGE"]
    spec = yaml.safe_load(DEMO_POD.read_text().replace("IMAGE", image))["spec"]
    spec["containers"][0] |= {"name": "base", "command": ["sh", "-c", "sleep 2"]}
    airflow.use_pods_with(**spec, nodeName=os.environ["PODHERD_TEST_NODE"])
    # The pod stays, to show how it ended, and only the sidecar's exit can release the result.
    airflow.configure("kubernetes_executor", delete_worker_pods=False)
    airflow.configure("podherd", sidecar_timeout=3600)
    scheduler = airflow.start_scheduler()

    ti, pod = scheduler.launch()
    update(ti, state="success")

    assert scheduler.result(ti) == ("success", None)
    states = {each["name"]: each["state"] for each in space.pod(pod)["status"]["containerStatuses"]}
    assert {name: state["terminated"]["exitCode"] for name, state in states.items()} == {"base": 0, "istio-proxy": 0}
