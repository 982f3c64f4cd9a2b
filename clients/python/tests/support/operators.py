"""Runs a real operator, and its trigger, as Airflow would. The task instance is a stand-in."""

import asyncio
import functools
import threading
import traceback
import uuid
from concurrent.futures import Future
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import Mock

from airflow.providers.cncf.kubernetes.version_compat import AIRFLOW_V_3_0_PLUS
from airflow.providers.common.compat.sdk import TaskDeferred, timezone

from podherd.airflow import _trigger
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

    def __init__(self, space, make_operator, run_id=None, try_number=1, max_tries=0, trigger=None):
        self.space, self.run_id = space, run_id or uuid.uuid4().hex
        self._known = {pod["metadata"]["uid"] for pod in space.pods()}
        self._make_operator = make_operator
        self.ti = Mock(dag_id="sales", task_id="load", run_id=self.run_id, map_index=-1, start_date=timezone.utcnow())
        self.ti.configure_mock(try_number=try_number, max_tries=max_tries, stats_tags={})
        self.ti.xcom_pull.side_effect = lambda key, **_: self.xcoms().get(key)
        self._first_trigger = trigger
        self._outcome = Future()
        threading.Thread(target=self._run, daemon=True).start()

    def has_attached(self):
        """Whether the operator knows its pod."""
        return "pod_name" in self.xcoms()

    def xcoms(self):
        return {call.kwargs["key"]: call.kwargs["value"] for call in self.ti.xcom_push.call_args_list}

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
        if not AIRFLOW_V_3_0_PLUS:
            from airflow.models.baseoperator import ExecutorSafeguard

            # Airflow 2 sets this up only on the main thread.
            ExecutorSafeguard._sentinel.callers = {}
        try:
            self._outcome.set_result(self._run_through_deferrals())
        except BaseException as error:
            self._outcome.set_exception(error)

    def _run_through_deferrals(self):
        context = {"ti": self.ti, "task_instance": self.ti, "run_id": self.run_id, "dag": SimpleNamespace()}
        method = resumption = None
        if self._first_trigger:
            method, resumption = "trigger_reentry", {"event": _run(self._first_trigger)}
        while True:
            self.operator = operator = self._make_operator()
            try:
                return operator.resume_execution(method, resumption, context) if method else operator.execute(context)
            except TaskDeferred as deferred:
                path, arguments = deferred.trigger.serialize()
                method = deferred.method_name
            module, _, name = path.rpartition(".")
            trigger = getattr(import_module(module), name)(**arguments)
            try:
                resumption = {"event": _run(trigger)}
            except Exception as error:
                method = "__fail__"
                resumption = {"error": "Trigger failure", "traceback": traceback.format_exception(error)}


def _run(trigger):
    return asyncio.run_coroutine_threadsafe(_fire(trigger), _triggerer()).result()


@functools.cache
def _triggerer():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


async def _fire(trigger):
    # The next test has another podherd.
    _trigger._connections.clear()
    event = await anext(trigger.run())
    await trigger.cleanup()
    return event.payload
