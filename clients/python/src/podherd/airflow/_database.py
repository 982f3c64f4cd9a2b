"""What the executor reads and writes in Airflow's database."""

import json
from collections.abc import Callable, Collection
from typing import Any

from airflow.jobs.job import Job
from airflow.models.log import Log
from airflow.models.taskinstance import TaskInstance
from airflow.models.taskinstancehistory import TaskInstanceHistory
from airflow.utils.session import create_session
from airflow.utils.sqlalchemy import with_row_locks
from airflow.utils.state import DagRunState
from sqlalchemy import select, update

from podherd import v1
from podherd.airflow import _retries
from podherd.airflow._cause import describe
from podherd.airflow._retries import Decision, Instance

FAILURE_EVENT = "pod failed"
# These rows are also the count of retries, which so outlasts the scheduler.
RETRY_EVENT = "infrastructure retry"


def no_longer_running(keys: Collection[Any]) -> list[Any]:
    """The keys whose workers have recorded an outcome."""
    if not keys:
        return []
    columns = (TaskInstance.dag_id, TaskInstance.task_id, TaskInstance.run_id, TaskInstance.try_number)
    is_running = TaskInstance.state.in_(("queued", "running", "restarting"))
    query = select(*columns, TaskInstance.map_index).where(TaskInstance.filter_for_tis(list(keys)), is_running)
    with create_session() as session:
        running = {tuple(row) for row in session.execute(query)}
    return [key for key in keys if tuple(key) not in running]


def may_retry(key: Any, allowed: int) -> bool:
    with create_session() as session:
        ti = session.scalar(_select(key))
        return ti is not None and _retries.may_retry(_instance(ti, session), allowed)


def settle(key: Any, verdict: v1.Task, allowed: int, is_ours: Callable[[Any], bool]) -> tuple[Decision, Any, str]:
    """Records a worker pod's failure, and grants a retry if one is due. Also gives the row, and a line for its log."""
    with create_session() as session:
        ti = session.scalar(with_row_locks(_select(key), of=TaskInstance, session=session))
        if ti is None or (ti.try_number == key.try_number and not is_ours(ti)):
            return Decision.IGNORE, ti, ""
        instance = _instance(ti, session)
        decision, line = _retries.decide(instance, key.try_number, verdict, allowed), describe(verdict)
        if decision is Decision.IGNORE:
            return decision, ti, ""
        session.add(Log(event=FAILURE_EVENT, task_instance=key, owner="podherd", extra=line))
        if decision is Decision.TAKE_RETRY_BACK:
            # The executor's event then fails it, with its callbacks.
            ti.state = "running"
        if decision in (Decision.FAIL, Decision.TAKE_RETRY_BACK) and (job_id := getattr(ti, "job_id", None)):
            # Airflow 2 ignores that event for a running task, and would wait for the worker's heartbeats to age.
            session.execute(update(Job).filter_by(id=job_id, state="running").values(state="failed"))
        if decision is Decision.RETRY:
            _run_again(ti, session)
        if decision in (Decision.RETRY, Decision.REFUND):
            ti.max_tries += 1
            retry = {"retry": instance.retries_used + 1, "of": allowed, "max_tries": ti.max_tries}
            session.add(Log(event=RETRY_EVENT, task_instance=key, owner="podherd", extra=json.dumps(retry)))
            line += f". The task runs again: infrastructure retry {retry['retry']} of {allowed}"
        return decision, ti, line


def _select(key: Any) -> Any:
    return select(TaskInstance).where(TaskInstance.filter_for_tis([key]))


def _instance(ti: Any, session: Any) -> Instance:
    same_task = {"dag_id": ti.dag_id, "task_id": ti.task_id, "run_id": ti.run_id, "map_index": ti.map_index}
    extra = session.scalar(select(Log.extra).filter_by(event=RETRY_EVENT, **same_task).order_by(Log.id.desc()).limit(1))
    last = json.loads(extra or "{}")
    # Clearing a task raises `max_tries`, and gives it all its retries back.
    used = last["retry"] if last.get("max_tries") == ti.max_tries else 0
    return Instance(ti.state, ti.try_number, ti.max_tries, ti.end_date, used)


def _run_again(ti: Any, session: Any) -> None:
    if ti.state == "failed":
        _reopen_run(ti, session)
    # A try that is up for retry is in the history already.
    if ti.state != "up_for_retry":
        if hasattr(ti, "prepare_db_for_next_try"):
            ti.prepare_db_for_next_try(session)
        else:  # Airflow 2
            TaskInstanceHistory.record_ti(ti, session=session)
    ti.state = ti.external_executor_id = None
    ti.clear_next_method_args()


def _reopen_run(ti: Any, session: Any) -> None:
    """The scheduler marks again those that another task's failure holds back."""
    held_back = update(TaskInstance).filter_by(dag_id=ti.dag_id, run_id=ti.run_id, state="upstream_failed")
    session.execute(held_back.values(state=None).execution_options(synchronize_session=False))
    run = ti.get_dagrun(session=session)
    if run.state in (DagRunState.FAILED, DagRunState.SUCCESS):
        run.state = DagRunState.QUEUED
