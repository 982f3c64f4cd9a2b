"""Real Airflow, on SQLite. No worker runs: where one would write its task's state, the tests do."""

import functools
import itertools
import json
import os
import uuid
from pathlib import Path

from airflow.cli.cli_parser import get_parser
from airflow.executors.executor_loader import ExecutorLoader
from airflow.jobs.job import Job
from airflow.models.serialized_dag import SerializedDagModel
from airflow.models.taskinstance import TaskInstance
from airflow.providers.cncf.kubernetes.executors.kubernetes_executor import KubernetesExecutor
from airflow.providers.cncf.kubernetes.version_compat import AIRFLOW_V_3_0_PLUS
from airflow.providers.common.compat.sdk import timezone
from airflow.utils.db import initdb
from airflow.utils.session import create_session
from airflow.utils.state import DagRunState
from airflow.utils.types import DagRunType

from support.cluster import container, running
from support.waiting import eventually

DAG = """
from airflow.providers.common.compat.sdk import DAG, task

# Tests leave tasks running, which must not hold up a later one.
with DAG("sales", schedule=None, is_paused_upon_creation=False, max_active_tasks=1000):
    @task
    def load():
        import os, time

        open(os.environ["STARTED"], "w").close()
        time.sleep(600)

    load() >> task(lambda: None, task_id="report")()
"""

# From Airflow 3.4.
HAS_ROW_PER_TRY = hasattr(TaskInstance, "working_set")

_job_ids = itertools.count(1000)


@functools.cache
def prepare_database():
    dags = Path(os.environ["AIRFLOW_HOME"]) / "dags"
    dags.mkdir()
    (dags / "sales.py").write_text(DAG)
    initdb()
    command = get_parser().parse_args(["dags", "reserialize"])
    command.func(command)


def new_task(**columns):
    """A new run's first task instance."""
    if AIRFLOW_V_3_0_PLUS:
        from airflow.utils.types import DagRunTriggeredByType

        origin = {"run_after": timezone.utcnow(), "triggered_by": DagRunTriggeredByType.TEST}
    else:
        origin = {"execution_date": timezone.utcnow(), "data_interval": (timezone.utcnow(), timezone.utcnow())}
    with create_session() as session:
        run = SerializedDagModel.get_dag("sales", session=session).create_dagrun(
            run_id=f"manual__{timezone.utcnow().isoformat()}_{uuid.uuid4().hex[:4]}",
            start_date=timezone.utcnow(),
            run_type=DagRunType.MANUAL,
            state=DagRunState.RUNNING,
            session=session,
            **origin,
        )
        ti = run.get_task_instance("load", session=session)
    return update(ti, **columns)


def key_of(ti):
    """The executor's key for this try."""
    return KubernetesExecutor.get_task_key(ti) if HAS_ROW_PER_TRY else ti.key


def begin_next_try(ti, **columns):
    """As Airflow does after a retry's delay, or when a task is cleared."""
    if not HAS_ROW_PER_TRY:
        return update(ti, try_number=ti.try_number + 1, **columns)
    with create_session() as session:
        if (row := row_of(ti, session)).id == ti.id:
            row.prepare_db_for_next_try(session)
    return update(ti, **columns)


def record_retry(ti):
    """As the API server does when a worker reports that."""
    update(ti, state="up_for_retry", end_date=timezone.utcnow())
    if HAS_ROW_PER_TRY:
        begin_next_try(ti)


def earlier_tries(ti):
    with create_session() as session:
        if HAS_ROW_PER_TRY:
            rows = session.query(TaskInstance).execution_options(include_all_attempts=True).filter_by(working_set=None)
        else:
            from airflow.models.taskinstancehistory import TaskInstanceHistory

            rows = session.query(TaskInstanceHistory)
        return len(rows.filter_by(run_id=ti.run_id).all())


def workers_job():
    """The columns by which an Airflow 2 worker shows that it is alive."""
    if AIRFLOW_V_3_0_PLUS:
        return {}
    with create_session() as session:
        session.add(job := Job(job_type="LocalTaskJob", state="running"))
    return {"job_id": job.id}


def row_of(ti, session, task_id=None):
    return session.query(TaskInstance).filter_by(run_id=ti.run_id, task_id=task_id or ti.task_id).one()


def update(ti, task_id=None, **columns):
    """Returns the row as it is now."""
    with create_session() as session:
        row = row_of(ti, session, task_id)
        for column, value in columns.items():
            setattr(row, column, value)
        return row


class Deployment:
    """Airflow's configuration for one test, all of it in environment variables."""

    def __init__(self, space, directory, monkeypatch):
        prepare_database()
        self.space = space
        self.schedulers = []
        self._template = directory / "pod.json"
        self._monkeypatch = monkeypatch
        self.use_pods_with()
        self.configure(
            "kubernetes_executor",
            in_cluster=False,
            config_file=space.kubeconfig,
            namespace=space.name,
            pod_template_file=self._template,
        )

    def configure(self, section, **settings):
        for key, value in settings.items():
            self._monkeypatch.setenv(f"AIRFLOW__{section}__{key}".upper(), str(value))

    def use_pods_with(self, *sidecars, **spec):
        containers = [container(name) for name in ("base", *sidecars)]
        spec = {"restartPolicy": "Never", "nodeName": self.space.node, "containers": containers} | spec
        self._template.write_text(json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {}, "spec": spec}))

    def start_scheduler(self, job_id=None):
        self.schedulers.append(Scheduler(self.space, job_id or next(_job_ids)))
        return self.schedulers[-1]


class Scheduler:
    """The executor as Airflow loads it, driven as Airflow's scheduler loop drives it."""

    def __init__(self, space, job_id):
        self.space = space
        self.events = []
        self.executor = ExecutorLoader.import_default_executor_cls()[0]()
        self.executor.job_id = job_id
        self.executor.start()

    def queue(self, ti=None, **columns):
        ti = update(ti or new_task(try_number=1), state="queued", queued_by_job_id=self.executor.job_id, **columns)
        with create_session() as session:
            row = row_of(ti, session)
            if AIRFLOW_V_3_0_PLUS:
                from airflow.executors.workloads import ExecuteTask

                self.executor.queue_workload(ExecuteTask.make(row), session=session)
            else:
                self.executor.queue_command(row, ["airflow", "tasks", "run", row.dag_id, row.task_id, row.run_id])
        return ti

    def launch(self, ti=None, space=None, **columns):
        """Returns the task instance and the name of its new pod."""
        space = space or self.space
        known = {pod["metadata"]["name"] for pod in space.pods()}
        ti = self.queue(ti, **columns)
        return ti, self.next_pod(known, space)

    def run(self, *sidecars, ti=None):
        """Launches a task, and plays its start."""
        ti, pod = self.launch(ti)
        self.space.report(pod, "Running", {name: running() for name in ("base", *sidecars)})
        return update(ti, state="running"), pod

    def next_pod(self, known, space=None):
        pods = (space or self.space).pods
        [name] = self.until("a new pod", lambda: {pod["metadata"]["name"] for pod in pods()} - set(known))
        return name

    def until(self, what, probe):
        def beat():
            self.executor.heartbeat()
            self.events += [(key, *event) for key, event in self.executor.get_event_buffer().items()]
            return probe()

        return eventually(what, beat)

    def results(self, ti):
        return [(state, info) for key, state, info in self.events if key == key_of(ti) and state != "queued"]

    def result(self, ti):
        [result] = self.until("the task's result", lambda: self.results(ti))
        assert key_of(ti) not in self.executor.running
        return result

    def catch_up(self):
        """Ends two tasks. The watches are ordered, so all that came before has been handled by then."""
        ti, pod = self.run()
        update(ti, state="success")
        self.space.finish(pod)
        assert self.result(ti) == ("success", None)
        # Only a failure goes by way of podherd.
        ti, pod = self.run()
        self.space.finish(pod, 1)
        assert self.result(ti) == ("failed", "Pod failed because of Error")
        self.space.delete(pod)
