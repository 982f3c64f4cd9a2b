"""Real Airflow with real workers and real operator pods on the real kubelet. The Istio proxy is a stand-in."""

from collections import Counter

import pytest

from support.cluster import Namespace, as_json
from support.server import Server
from support.stack import SLOTS, Stack

pytestmark = [pytest.mark.stack, pytest.mark.timeout(900)]

PODS = [f"{mode}_{template}" for mode in ("plain", "deferred") for template in ("plain", "sidecar")]


@pytest.fixture(scope="module")
def server(kubeconfig, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("podherd"), kubeconfig, {"logs": {"keep_tail": True}, "watch": {}})
    yield server.ready()
    server.kill()


@pytest.fixture(scope="module")
def stack(kubeconfig, server, tmp_path_factory):
    stack = Stack(Namespace(kubeconfig), server, tmp_path_factory.mktemp("airflow"))
    try:
        stack.start()
        yield stack
    finally:
        stack.stop()


class Disruptor:
    """Ends each pod that says it is at work. A task called `…_once` may finish on its next."""

    def __init__(self, stack):
        self.stack, self.count = stack, Counter()

    def __call__(self):
        space = self.stack.space
        for ready in self.stack.shared.glob("*.ready"):
            task = ready.stem
            pods = [pod for pod in space.pods(f"task_id={task}") if "deletionTimestamp" not in pod["metadata"]]
            names = [pod["metadata"]["name"] for pod in pods if pod["status"]["phase"] == "Running"]
            is_deferred = self.stack.query("select 1 from task_instance where task_id = ? and state = 'deferred'", task)
            if not names or (task.startswith("deferred") and not is_deferred):
                continue
            ready.unlink()
            self.count[task] += 1
            if task.endswith("_once"):
                ready.with_suffix(".finish").touch()
            if task.endswith("_deleted"):
                space.delete(names[0], grace=20)
            else:
                as_json(
                    space.api.create_namespaced_pod_eviction, names[0], space.name, {"metadata": {"name": names[0]}}
                )


def test_an_evicted_operator_pod_is_never_a_success_and_costs_no_retry(stack):
    results = stack.run("operators", disruptor := Disruptor(stack))

    for pod in PODS:
        once, twice = f"{pod}_once", f"{pod}_twice"
        assert (results[once], disruptor.count[once], stack.callbacks(once)) == (("success", 1), 1, []), once
        assert "infrastructure retry 1 of 1" in stack.log("operators", once)
        assert (results[twice], disruptor.count[twice]) == (("failed", 1), 2), twice
        [exception] = stack.until("the callback", lambda twice=twice: stack.callbacks(twice))
        for text in (exception, stack.log("operators", twice)):
            assert all(part in text for part in ("ended KILLED, Evicted", "exit code 0", "stopped early")), text

    for mode in ("plain", "deferred"):
        log = stack.log("operators", f"{mode}_bug")
        assert results[f"{mode}_bug"] == ("failed", 1)
        assert all(part in log for part in ("the task's own fault, exit code 3", "no such table")), log
        assert "infrastructure retry" not in log
        assert results[f"{mode}_xcom"] == ("success", 1)
        assert (
            stack.api(f"dags/operators/dagRuns/run/taskInstances/{mode}_xcom/xcomEntries/return_value")["value"] == 42
        )
        # The pod is kept, and ends only if its proxy is stopped.
        is_over = lambda mode=mode: stack.space.pods(f"task_id={mode}_xcom")[0]["status"]["phase"] == "Succeeded"  # noqa: E731
        stack.until("the proxy's exit", is_over)
    assert results["init_bug"] == ("failed", 1)
    assert all(part in stack.log("operators", "init_bug") for part in ("[setup] 1001", "InitContainerFailed"))


def test_an_evicted_worker_costs_no_retry_and_its_log_says_why(stack):
    results = stack.run("workers", Disruptor(stack))

    for task in ("bash_once", "ignores_sigterm_once"):
        assert (results[task], stack.callbacks(task)) == (("success", 2), []), task
        assert "ended KILLED, Evicted" in stack.log("workers", task)
        events = stack.api(f"eventLogs?dag_id=workers&task_id={task}")["event_logs"]
        assert any("Evicted" in event["extra"] for event in events if event["event"] == "pod failed")
    assert results["downstream"] == ("success", 1)
    for task in ("bash_bug", "bash_deleted"):
        assert results[task] == ("failed", 1), task
        assert len(stack.until("the callback", lambda task=task: stack.callbacks(task))) == 1
    assert "ended KILLED, Deleted" in stack.log("workers", "bash_deleted")


def test_a_run_with_more_tasks_than_slots_finishes_without_podherd(stack, server):
    server.kill()
    results = stack.run("outage")

    assert sum(task.startswith("worker") for task in results) > SLOTS
    assert set(results.values()) == {("success", 1)}
    for task in ("plain", "deferred"):
        assert stack.log("outage", task).count("Going on without podherd") == 1
    assert (stack.home / "scheduler.log").read_text().count("with the provider's own watcher") == 1
    assert not stack.has_contained_errors()
