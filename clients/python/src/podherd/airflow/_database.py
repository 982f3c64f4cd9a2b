"""What the executor reads and writes in Airflow's database."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from airflow.jobs.job import Job
from airflow.models.log import Log
from airflow.models.taskinstance import TaskInstance
from airflow.models.taskinstancekey import TaskInstanceKey
from airflow.providers.cncf.kubernetes.version_compat import AIRFLOW_V_3_0_PLUS
from airflow.utils.session import create_session
from airflow.utils.sqlalchemy import with_row_locks
from airflow.utils.state import DagRunState
from sqlalchemy import select, update

from podherd import v1
from podherd.airflow import _private, _retries
from podherd.airflow._cause import describe
from podherd.airflow._retries import Decision, Instance

FAILURE_EVENT = "pod failed"
# These rows are also the count of retries, which so outlasts the scheduler.
RETRY_EVENT = "infrastructure retry"
OBSERVED_EVENT = "podherd observed"


@dataclass(frozen=True)
class Try:
    """The try that one of the executor's keys names."""

    number: int
    # Its own row, and that of the task instance's newest try. Before Airflow 3.4 those are one.
    row: Any
    newest: Any
    instance: Instance

    @property
    def state(self) -> str | None:
        """None once a later try has begun."""
        return self.instance.state if self.instance.try_number == self.number else None

    def event(self, name: str, extra: str) -> Any:
        return Log(event=name, task_instance=self.row, try_number=self.number, owner="podherd", extra=extra)


def is_task_key(key: Any) -> bool:
    """The executor also runs callbacks and connection tests, and later versions may add more."""
    return isinstance(key, TaskInstanceKey) or type(key).__name__ == "TaskInstanceUuid"


def find(key: Any) -> Try | None:
    with create_session() as session:
        return _find(key, session)


def executor_config_of(attributes: Mapping[str, str]) -> Any:
    """For a pod that this executor may have no key for."""
    names = {column: attributes.get(column) for column in ("dag_id", "task_id", "run_id")}
    with create_session() as session:
        return session.scalar(select(TaskInstance.executor_config).filter_by(**names).limit(1))


def note_observed(key: Any, line: str) -> None:
    with create_session() as session:
        if found := _find(key, session):
            session.add(found.event(OBSERVED_EVENT, line))


def settle(key: Any, verdict: v1.Task, allowed: int, is_ours: Callable[[Any], bool]) -> tuple[Decision, Any, str]:
    """Records a worker pod's failure, and grants a retry if one is due. Also gives the row, and a line for its log."""
    with create_session() as session:
        found = _find(key, session, lock=True)
        if found is None or (found.instance.try_number == found.number and not is_ours(found.row)):
            return Decision.IGNORE, None, ""
        decision, line = _retries.decide(found.instance, found.number, verdict, allowed), describe(verdict)
        if decision is Decision.IGNORE:
            return decision, None, ""
        session.add(found.event(FAILURE_EVENT, line))
        if decision is Decision.TAKE_RETRY_BACK:
            # The executor's event then fails it, with its callbacks.
            found.newest.state = "running"
        if decision in (Decision.FAIL, Decision.TAKE_RETRY_BACK) and (job_id := getattr(found.row, "job_id", None)):
            # Airflow 2 ignores the executor's event for a running task, until the worker's heartbeats have aged.
            session.execute(update(Job).filter_by(id=job_id, state="running").values(state="failed"))
        if decision in (Decision.RETRY, Decision.REFUND):
            next_try = _run_again(found.newest, session) if decision is Decision.RETRY else found.newest
            next_try.max_tries += 1
            retry = {"retry": found.instance.retries_used + 1, "of": allowed, "max_tries": next_try.max_tries}
            session.add(found.event(RETRY_EVENT, json.dumps(retry)))
            line += f". The task runs again: infrastructure retry {retry['retry']} of {allowed}"
        return decision, found.row, line


def take_back_unearned_retry(key: Any) -> bool:
    """For a pod with no failure on record. In Airflow 2, a task that was cleared while it ran looks just the same."""
    with create_session() as session:
        found = _find(key, session, lock=True) if AIRFLOW_V_3_0_PLUS else None
        if not (found and _retries.has_unearned_retry(found.instance, found.number)):
            return False
        found.newest.state = "running"
        return True


def _find(key: Any, session: Any, lock: bool = False) -> Try | None:
    if isinstance(key, TaskInstanceKey):
        row, query = None, select(TaskInstance).where(TaskInstance.filter_for_tis([key]))
    elif row := session.get(TaskInstance, key.id):
        query = select(TaskInstance).filter_by(**_private.place_in_run(row))
    else:
        return None
    newest = session.scalar(with_row_locks(query, of=TaskInstance, session=session) if lock else query)
    if newest is None:
        return None
    number = row.try_number if row else key.try_number
    row = row or newest
    # From Airflow 3.4 the next try's row does the waiting for a retry, where that used to be the failed try's.
    is_waiting = _private.is_archived(row) and newest.state == "up_for_retry" and newest.try_number == number + 1
    shown = row if is_waiting else newest
    instance = Instance(
        newest.state, shown.try_number, newest.max_tries, shown.end_date, _retries_used(newest, session)
    )
    return Try(number, row, newest, instance)


def _retries_used(ti: Any, session: Any) -> int:
    same_task = {"dag_id": ti.dag_id, "task_id": ti.task_id, "run_id": ti.run_id, "map_index": ti.map_index}
    extra = session.scalar(select(Log.extra).filter_by(event=RETRY_EVENT, **same_task).order_by(Log.id.desc()).limit(1))
    last = json.loads(extra or "{}")
    # Clearing a task raises `max_tries`, and gives it all its retries back.
    return int(last["retry"]) if last.get("max_tries") == ti.max_tries else 0


def _run_again(ti: Any, session: Any) -> Any:
    """Returns the next try's row."""
    if ti.state == "failed":
        _reopen_run(ti, session)
    # A try that is up for retry is in the history already.
    if ti.state != "up_for_retry":
        ti = _private.archive_try(ti, session)
    ti.state = ti.external_executor_id = None
    ti.clear_next_method_args()
    return ti


def _reopen_run(ti: Any, session: Any) -> None:
    """The scheduler marks again those that another task's failure holds back."""
    held_back = update(TaskInstance).filter_by(dag_id=ti.dag_id, run_id=ti.run_id, state="upstream_failed")
    session.execute(held_back.values(state=None).execution_options(synchronize_session=False))
    run = ti.get_dagrun(session=session)
    if run.state in (DagRunState.FAILED, DagRunState.SUCCESS):
        run.state = DagRunState.QUEUED
