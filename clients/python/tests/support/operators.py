"""Runs a real operator, and its trigger, as Airflow would. The task instance is a stand-in."""

import asyncio
import threading
import uuid
from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import Mock

from airflow.providers.common.compat.sdk import TaskDeferred, timezone

import podherd.airflow
from support.cluster import IMAGE, running
from support.waiting import eventually


def arguments(space, **others):
    spec = {"nodeName": space.node, "containers": [{"name": others.get("base_container_name", "base")}]}
    spec["containers"] += [{"name": name, "image": IMAGE} for name in others.pop("sidecars", ())]
    return {
        "task_id": "load",
        "image": IMAGE,
        "namespace": space.name,
        "pod_template_dict": {"apiVersion": "v1", "kind": "Pod", "metadata": {}, "spec": spec},
        "kubernetes_conn_id": None,
        "in_cluster": False,
        "get_logs": False,
        "poll_interval": 0.1,
        "startup_check_interval_seconds": 1,
        "log_pod_spec_on_failure": False,
    } | others


class Try:
    """One try of a task, on a thread. After each deferral there is a new operator, as in a new worker."""

    def __init__(self, space, make_operator, run_id=None, try_number=1, max_tries=0):
        self.space, self.run_id = space, run_id or uuid.uuid4().hex
        self.triggers = []
        self._known = {pod["metadata"]["uid"] for pod in space.pods()}
        self._make_operator = make_operator
        self._ti = Mock(dag_id="sales", task_id="load", run_id=self.run_id, map_index=-1, start_date=timezone.utcnow())
        self._ti.configure_mock(try_number=try_number, max_tries=max_tries, stats_tags={})
        self._outcome = Future()
        threading.Thread(target=self._run, daemon=True).start()

    def next_pod(self, *containers):
        """Waits for the operator's next pod, and reports these containers as running."""

        def new_pods():
            assert not self._outcome.done(), self.result()
            return [pod["metadata"] for pod in self.space.pods() if pod["metadata"]["uid"] not in self._known]

        [pod] = eventually("a new pod", new_pods)
        self._known.add(pod["uid"])
        if containers:
            self.space.report(pod["name"], "Running", {name: running() for name in containers})
        return pod["name"]

    def is_done(self):
        return self._outcome.done()

    def result(self):
        return self._outcome.result(timeout=120)

    def _run(self):
        context = {"ti": self._ti, "task_instance": self._ti, "run_id": self.run_id, "dag": SimpleNamespace()}
        event = None
        while True:
            try:
                operator = self._make_operator()
                result = operator.trigger_reentry(context, event) if event else operator.execute(context)
            except TaskDeferred as deferred:
                self.triggers.append(deferred.trigger)
                event = asyncio.run(_fire(deferred.trigger))
            except BaseException as error:
                return self._outcome.set_exception(error)
            else:
                return self._outcome.set_result(result)


async def _fire(trigger):
    path, arguments = trigger.serialize()
    trigger = getattr(podherd.airflow, path.removeprefix("podherd.airflow."))(**arguments)
    try:
        return (await anext(trigger.run())).payload
    finally:
        await trigger.hook.close()
