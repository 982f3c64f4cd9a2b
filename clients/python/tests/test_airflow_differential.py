"""One set of DAGs under stock Airflow and under the policy, on the real kubelet.

`scripts/airflow-differential` runs it. All runs share one database, API server and triggerer.
Each has a scheduler of its own, whose forks run the operators.
"""

import time
from dataclasses import dataclass, field, replace
from datetime import datetime

import pytest
from kubernetes import client

from support.cluster import Namespace, as_json
from support.server import Server
from support.stack import TESTS, Stack

pytestmark = [pytest.mark.differential, pytest.mark.timeout(3600)]

DAGS = ("pods", "dbt", "workers")
STOCK = {"AIRFLOW__CORE__EXECUTOR": "KubernetesExecutor,LocalExecutor", "WITHOUT_POLICY": "true"}
# The forks then need not import them, which is most of a short task's work.
PRELOAD = "import airflow.providers.cncf.kubernetes.operators.job"
# How long a finished pod stays before the test, as a garbage collector, deletes it.
COLLECTED_AFTER = 30


@dataclass(frozen=True)
class Outcome:
    state: str
    tries: int
    xcoms: dict
    callbacks: list
    # The phases of the pods that it left.
    pods: list
    has_flushed: bool
    seconds: float = field(compare=False)


def succeeds(outcome, **changes):
    return replace(outcome, **{"state": "success", "callbacks": ["success"], "pods": []} | changes)


PAIRS = ["creation", "cleanup", "creation", "cleanup", "success"]
# All that podherd may change, as a function of the stock outcome.
IMPROVEMENTS = {
    "plain_evicted": lambda stock: succeeds(stock, callbacks=PAIRS),
    "deferred_evicted": lambda stock: succeeds(stock, callbacks=PAIRS),
    # Stock Airflow takes these three for successes, with their work not done.
    "plain_job_no_retry_evicted": lambda stock: replace(stock, state="failed", callbacks=["failure"]),
    "plain_job_evicted": succeeds,
    "deferred_job_evicted": succeeds,
    "worker_evicted": lambda stock: succeeds(stock, tries=2, xcoms={"return_value": ""}),
    "plain_proxy": succeeds,
}


@pytest.fixture(scope="module")
def server(kubeconfig, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("podherd"), kubeconfig, {"watch": {}})
    yield server.ready()
    server.kill()


@pytest.fixture(scope="module")
def stack(kubeconfig, server, tmp_path_factory):
    dags = (TESTS / "stack/differential").glob("*.py")
    stack = Stack(Namespace(kubeconfig), server, tmp_path_factory.mktemp("airflow"), dags, slots=6)
    try:
        stack.start(with_scheduler=False)
        stack.until("all DAGs", lambda: len(stack.query("select 1 from serialized_dag")) >= len(DAGS))
        yield stack
    finally:
        stack.stop()


@pytest.fixture(scope="module")
def stock(stack):
    return Run(stack, "stock", STOCK)


class Run:
    """Runs all the DAGs and a connection test, and plays the cluster and the people who interrupt them."""

    def __init__(self, stack, name, env):
        self.stack, self.space, self.name = stack, stack.space, name
        self._collect_at = {}
        stack.start_scheduler(env, PRELOAD)
        for dag in DAGS:
            stack.api(f"dags/{dag}/dagRuns", {"dag_run_id": name, "logical_date": None})
        test = {"connection_id": name, "conn_type": "fs", "extra": '{"path": "/"}', "executor": "KubernetesExecutor"}
        stack.api("connections/enqueue-test", test)
        stack.until(f"the run {name}", self._has_ended)
        stack.stop_scheduler()

        columns = "dag_id, task_id, state, try_number, start_date, end_date"
        rows = stack.query(f"select {columns} from task_instance where run_id = ? order by try_number", name)
        self.outcomes = {row[1]: self._outcome(*row) for row in rows}
        self.others = {
            "connection test": stack.query("select state from connection_test_request where connection_id = ?", name),
            "deadline's callback": (stack.shared / "deadline.missed").exists(),
            "runs of dbt": self.read("dbt", "runs").split(),
        }
        for task, outcome in sorted(self.outcomes.items()):
            print(name, task, outcome)
        print(name, self.others)
        self._clear_up()

    def read(self, task, kind):
        file = self.stack.shared / f"{self.name}.{task}.{kind}"
        return file.read_text() if file.exists() else ""

    def log(self, task):
        return self.stack.log("workers" if task.startswith("worker") else "pods", task, run=self.name)

    def _has_ended(self):
        self._interrupt()
        self._collect()
        is_open = "select 1 from dag_run where state not in ('success', 'failed')"
        workers = self.space.pods("kubernetes_executor=True")
        return not self.stack.query(is_open) and all(pod["status"]["phase"] == "Failed" for pod in workers)

    def _interrupt(self):
        for ready in self.stack.shared.glob(f"{self.name}.*.ready"):
            task = ready.suffixes[-2].lstrip(".")
            dag, expected = "workers" if task.startswith("worker") else "pods", "running"
            if task.startswith("deferred"):
                expected = "deferred"
            where = "where run_id = ? and task_id = ? and state = ?"
            pods = [pod for pod in self.space.pods(f"task_id={task}") if pod["status"]["phase"] == "Running"]
            if not pods or not self.stack.query(f"select 1 from task_instance {where}", self.name, task, expected):
                continue
            ready.rename(ready.with_suffix(".acted"))
            if task.endswith("_cleared"):
                body = {"dry_run": False, "only_failed": False, "dag_run_id": self.name, "task_ids": [task]}
                self.stack.api(f"dags/{dag}/clearTaskInstances", body)
            elif task.endswith("_marked"):
                path = f"dags/{dag}/dagRuns/{self.name}/taskInstances/{task}"
                self.stack.api(path, {"new_state": "success"}, method="PATCH")
            else:
                pod = pods[0]["metadata"]["name"]
                as_json(
                    self.space.api.create_namespaced_pod_eviction, pod, self.space.name, {"metadata": {"name": pod}}
                )

    def _collect(self):
        for pod in self.space.pods("task_id=plain_collected"):
            name = pod["metadata"]["name"]
            if pod["status"]["phase"] != "Succeeded":
                continue
            if time.monotonic() > self._collect_at.setdefault(name, time.monotonic() + COLLECTED_AFTER):
                self.space.delete(name)

    def _outcome(self, dag, task, state, tries, start, end):
        entries = f"dags/{dag}/dagRuns/{self.name}/taskInstances/{task}/xcomEntries"
        keys = [entry["key"] for entry in self.stack.api(entries)["xcom_entries"]]
        # The others hold names and times.
        has_value = lambda key: key == "return_value" or key.endswith("_status")  # noqa: E731
        xcoms = {key: self.stack.api(f"{entries}/{key}")["value"] if has_value(key) else "…" for key in sorted(keys)}
        left = [pod for pod in self.space.pods(f"task_id={task}") if "deletionTimestamp" not in pod["metadata"]]
        seconds = (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds() if start and end else 0
        has_flushed = (self.stack.shared / f"{self.name}.{task}.flushed").exists()
        phases = [pod["status"]["phase"] for pod in left]
        return Outcome(state, tries, xcoms, self.read(task, "callbacks").split(), phases, has_flushed, round(seconds))

    def _clear_up(self):
        (self.stack.shared / "deadline.missed").unlink(missing_ok=True)
        as_json(client.BatchV1Api(self.space.api.api_client).delete_collection_namespaced_job, self.space.name)
        as_json(self.space.api.delete_collection_namespaced_pod, self.space.name, label_selector="task_id")


def assert_same(run, stock, improvements):
    expected = {task: improvements.get(task, lambda same: same)(outcome) for task, outcome in stock.outcomes.items()}
    assert {task: outcome for task, outcome in run.outcomes.items() if outcome != expected[task]} == {}
    assert (run.outcomes.keys(), run.others) == (expected.keys(), stock.others)
    assert not run.stack.has_contained_errors()
    # No task waits for podherd, or for a sidecar that the provider would not wait for. A deferred one waits for slots.
    for task in ("plain_xcom", "plain_in_time", "plain_bug"):
        assert run.outcomes[task].seconds < stock.outcomes[task].seconds + 25, task


def test_the_stock_run_has_what_the_others_are_compared_on(stock):
    failed = {task for task, outcome in stock.outcomes.items() if outcome.state != "success"}
    forms = {f"{form}_{case}" for form in ("plain", "deferred") for case in ("bug", "evicted", "unschedulable")}
    assert failed == forms | {"plain_proxy", "plain_no_retry_evicted", "worker_evicted"}
    assert stock.others == {"connection test": [("success",)], "deadline's callback": True, "runs of dbt": ["run"]}
    assert all(stock.outcomes[f"{form}_flushes"].has_flushed for form in ("plain", "deferred"))
    assert stock.outcomes["plain_xcom"].xcoms["return_value"] == 42
    assert {"orders_run", "revenue_run"} <= stock.outcomes.keys()


def test_with_podherd_up_only_the_listed_improvements_differ(stack, stock):
    run = Run(stack, "up", {})
    assert_same(run, stock, IMPROVEMENTS)
    for form in ("plain", "deferred"):
        assert "did not start and is PENDING, Unschedulable" in run.read(f"{form}_unschedulable", "cause")
        assert "Starting a new Job: infrastructure retry 1 of 1" in run.log(f"{form}_job_evicted")
    assert "ended KILLED, Evicted" in run.read("plain_no_retry_evicted", "cause")


def test_observing_changes_nothing_and_records_the_improvements(stack, stock):
    run = Run(stack, "observe", {"AIRFLOW__PODHERD__MODE": "observe"})
    assert_same(run, stock, {})
    noted = {task for task in run.outcomes if task.startswith(("plain", "deferred")) and "would have" in run.log(task)}
    # It can't know yet that those sidecars will end by themselves.
    assert noted - {"plain_flushes", "deferred_flushes"} == IMPROVEMENTS.keys() - {"worker_evicted"}
    rows = stack.query("select task_id from log where event = 'podherd observed' and run_id = 'observe'")
    assert rows == [("worker_evicted",)]
    assert "would leave this operator alone" in stack.log("dbt", "dbt_producer_watcher", run="observe")


def test_with_podherd_down_nothing_differs(stack, stock, server):
    server.kill()
    assert_same(Run(stack, "down", {}), stock, {})
