"""podherd's part in the executor: it holds a pod's result until the verdict is there, and acts on that.

The scheduler never waits for podherd. Other threads make the calls, and leave in one inbox what is to be done next.
All of that runs in `sync`, on the scheduler's own thread.
"""

import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any

from airflow.models.taskinstancekey import TaskInstanceKey
from airflow.providers.common.compat.sdk import Stats
from airflow.utils.state import TaskInstanceState

import podherd
from podherd import has_ended, is_failure, v1
from podherd.airflow import _database, _inquiry, _outcomes, _private, _retries, _sidecars, _stock, _task_log
from podherd.airflow._cause import describe
from podherd.airflow._ledger import Action, Ledger, Report, StopSidecars
from podherd.airflow._retries import Decision
from podherd.airflow._settings import CALL_TIMEOUT, Mode, Settings
from podherd.airflow._watcher import Watcher

log = logging.getLogger("airflow.executors.podherd")

# The provider reports a pod again for each change, up to its deletion.
_REMEMBERED_PODS = 4096
# With any other state, the worker has recorded an outcome that no verdict changes.
_OPEN_STATES = (None, "queued", "running", "up_for_retry", "failed")

PodName = tuple[str, str]


class Workers:
    def __init__(self, executor: Any, settings: Settings) -> None:
        self._executor, self._settings = executor, settings
        self._client = settings.client()
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._ledger = Ledger(executor.scheduler_job_id, self._settings_of_pod)
        # The provider's results that wait for podherd, and podherd's answers. None stands for no verdict.
        self._waiting: dict[PodName, Any] = {}
        self._answers: dict[PodName, v1.Task | None] = {}
        self._judged: deque[str] = deque(maxlen=_REMEMBERED_PODS)
        self._has_fallen_back = False
        # A thread for every slot, and apart, so that no verdict waits for a sidecar.
        threads = executor.kube_config.parallelism + 8
        self._inquiries = ThreadPoolExecutor(threads, thread_name_prefix="podherd-inquiry")
        self._errands = ThreadPoolExecutor(threads, thread_name_prefix="podherd-errand")
        namespaces = _namespaces(executor.kube_config)
        open_watch = partial(self._client.watch, namespaces=namespaces, label_selector=_private.WORKERS_SELECTOR)
        self._watcher = Watcher(open_watch, lambda event: self._inbox.put(partial(self._hear, event)))
        self._watcher.start()

    def close(self) -> None:
        for result in self._waiting.values():
            self._executor.result_queue.put(result)
        self._watcher.close()
        self._client.close()
        for pool in (self._inquiries, self._errands):
            pool.shutdown(wait=False, cancel_futures=True)

    def sync(self) -> None:
        self._note_health()
        for _ in range(self._inbox.qsize()):
            with _stock.contained(log, "follow a worker's pod"):
                self._inbox.get()()
        for action in self._ledger.tick(time.monotonic()):
            with _stock.contained(log, "free a worker's pod"):
                self._act(action)

    def may_retry(self, key: Any, executor_config: Any) -> bool:
        """Whether the plug-in is to keep the task's next pod from recording a failure on SIGTERM."""
        # From Airflow 3.4, whose keys are UUIDs, a worker keeps the cluster's SIGTERM from its task.
        if not isinstance(key, TaskInstanceKey):
            return False
        settings = self._settings.for_task(executor_config)
        if settings.mode is not Mode.ENFORCE or not settings.infrastructure_retries or self._watcher.problem:
            return False
        found = _database.find(key)
        return found is not None and _retries.may_retry(found.instance, settings.infrastructure_retries)

    def amend(self, result: Any) -> tuple[Any, Callable[[], None] | None]:
        """What the provider is to get in place of `result`, which may be nothing for now, and what follows that."""
        pod = (result.namespace, result.pod_name)
        if result.state not in (None, TaskInstanceState.FAILED) or not _database.is_task_key(result.key):
            return result, None
        if pod in self._answers:
            return self._amend_by(result, self._answers.pop(pod))
        if pod in self._waiting:
            return None, None
        found = _database.find(result.key)
        if not found or (result.state is None and found.instance.state not in _OPEN_STATES):
            return result, None
        settings = self._settings.for_task(found.row.executor_config)
        if settings.mode is Mode.OFF:
            return result, None
        is_down = self._watcher.problem and not settings.fallback_after
        if settings.mode is Mode.OBSERVE:
            if not is_down and result.key in self._executor.running:
                self._ask(result, partial(self._observe, result, found, settings))
            return result, None
        if is_down:
            return self._amend_by(result, None)
        self._ask(result, partial(self._answer, result))
        self._waiting[pod] = result
        return None, None

    def _note_health(self) -> None:
        problem = self._watcher.problem
        if problem and not self._has_fallen_back:
            log.warning("Going on without podherd, with the provider's own watcher: %s", problem)
            Stats.incr("podherd.executor.fallbacks")
        elif self._has_fallen_back and not problem:
            log.info("podherd answers again")
        self._has_fallen_back = bool(problem)
        Stats.gauge("podherd.executor.fallback", int(self._has_fallen_back))

    def _ask(self, result: Any, then: Callable[[v1.Task | None], None]) -> None:
        fatal_reasons = self._executor.kube_config.worker_pod_pending_fatal_container_state_reasons

        def is_done(task: v1.Task) -> bool:
            """The provider gives up on a pod that can't start, which has no verdict to wait for."""
            return has_ended(task) or any(each.reason in fatal_reasons for each in task.containers)

        def ask() -> None:
            task = None
            with _stock.contained(log, f"get the verdict on {result.namespace}/{result.pod_name}"):
                name = (result.namespace, result.pod_name)
                task = _inquiry.about_pod(self._client, *name, "", self._settings.fallback_after).wait(is_done)
            is_usable = task and _outcomes.is_verdict(task) and _is_pod_of(result.key, task)
            self._inbox.put(partial(then, task if is_usable else None))

        self._inquiries.submit(ask)

    def _answer(self, result: Any, verdict: v1.Task | None) -> None:
        """The result goes through the provider's queue again, whose loop repeats what fails."""
        pod = (result.namespace, result.pod_name)
        self._waiting.pop(pod, None)
        self._answers[pod] = verdict
        self._executor.result_queue.put(result)

    def _amend_by(self, result: Any, verdict: v1.Task | None) -> tuple[Any, Callable[[], None] | None]:
        key = result.key
        is_awaited = key in self._executor.running
        if verdict is None:
            return result, partial(self._take_back_unearned_retry, key) if is_awaited else None
        if verdict.uid in self._judged:
            return None, None
        failure = _outcomes.failure(verdict)
        if self._ledger.has_successor(verdict):
            cleanup = None if failure else result._replace(key=None, state=_private.COMPLETED)
            return cleanup, partial(self._judged.append, verdict.uid)
        # The provider would take a later try's `queued` for this one's, and launch it again.
        if failure and (found := _database.find(key)) and found.state != "queued":
            self._executor.rule_out_launch_retry(key)

        def conclude() -> None:
            self._judged.append(verdict.uid)
            # A pod that failed before its task began may just have been launched again.
            if not is_awaited or key in self._executor.running:
                return
            if not failure or self._settle(key, verdict) is Decision.FAIL:
                self._take_back_unearned_retry(key)

        return result._replace(state=TaskInstanceState.FAILED if failure else None, failure_details=failure), conclude

    def _settle(self, key: Any, verdict: v1.Task) -> Decision:
        executor = self._executor

        def is_ours(ti: Any) -> bool:
            """A deferred task resumes under its old key, here or with another scheduler."""
            return str(ti.queued_by_job_id) == executor.scheduler_job_id and not executor.has_task(ti)

        if not (found := _database.find(key)):
            return Decision.IGNORE
        allowed = self._settings.for_task(found.row.executor_config).infrastructure_retries
        decision, ti, line = _database.settle(key, verdict, allowed, is_ours)
        if decision in (Decision.RETRY, Decision.REFUND):
            executor.event_buffer.pop(key, None)
            log.warning("%s: %s", key, line)
            Stats.incr("podherd.executor.infrastructure_retries")
        if line:
            # The row is no longer in a session, and names the log's file.
            ti.try_number = found.number
            self._run(f"add to the log of {ti.dag_id}.{ti.task_id}", partial(_task_log.append, ti, line))
        return decision

    def _take_back_unearned_retry(self, key: Any) -> None:
        if key not in self._executor.running and _database.take_back_unearned_retry(key):
            self._executor.event_buffer[key] = (TaskInstanceState.FAILED, "The worker was told to stop")

    def _observe(self, result: Any, found: _database.Try, settings: Settings, verdict: v1.Task | None) -> None:
        if not verdict or not is_failure(verdict):
            return
        decision = _retries.decide(found.instance, found.number, verdict, settings.infrastructure_retries)
        if decision in (Decision.RETRY, Decision.REFUND):
            self._note_difference(result.key, f"run the task again. {describe(verdict)}")
        elif result.state is None and found.state in ("queued", "running"):
            self._note_difference(result.key, f"failed the task at once. {describe(verdict)}")

    def _note_difference(self, key: Any, deed: str) -> None:
        _database.note_observed(key, _stock.note_difference(log, deed))

    def _hear(self, event: podherd.Event) -> None:
        for action in self._ledger.hear(event, time.monotonic()):
            self._act(action)

    def _act(self, action: Action) -> None:
        task = action.task
        key = next((key for key in self._executor.running if _is_pod_of(key, task)), None)
        if isinstance(action, StopSidecars):
            self._run(f"stop the sidecars of {task.namespace}/{task.pod_name}", partial(self._stop, action, key))
            return
        settings = self._settings_of_pod(task)
        if not settings or settings.mode is not Mode.ENFORCE:
            return
        pod = (task.namespace, task.pod_name)
        has_failed, is_final = is_failure(task), isinstance(action, Report)
        if key is None:
            if is_final and not has_failed:
                self._executor.result_queue.put(_private.new_result(None, _private.COMPLETED, *pod))
        elif pod in self._waiting:
            # The provider has a result of its own.
            return
        # A failure is news to Airflow, and can be given early as long as its pod is kept.
        elif is_final or (has_failed and not self._executor.kube_config.delete_worker_pods_on_failure):
            self._answer(_private.new_result(key, TaskInstanceState.FAILED if has_failed else None, *pod), task)
        elif not has_failed and not self._ledger.has_successor(task):
            self._executor.result_queue.put(_private.new_result(key, _private.ADOPTED, *pod))

    def _stop(self, action: StopSidecars, key: Any) -> None:
        """On another thread."""
        task, settings = action.task, action.settings
        if settings.mode is Mode.ENFORCE:
            attempt = _sidecars.stop(
                self._client, task, settings.sidecar_timeout, log, is_flush_over=action.is_flush_over
            )
            self._inbox.put(lambda: self._ledger.attempted(task.uid, attempt, time.monotonic()))
        elif key and (planned := _sidecars.plan(self._client, task, CALL_TIMEOUT, log).planned):
            deed = f"stopped the sidecars {', '.join(planned)} of {task.namespace}/{task.pod_name}, if they ran on"
            self._inbox.put(partial(self._note_difference, key, deed))

    def _run(self, purpose: str, errand: Callable[[], None]) -> None:
        self._errands.submit(_stock.contained(log, purpose)(errand))

    def _settings_of_pod(self, task: v1.Task) -> Settings | None:
        settings = self._settings.for_task(_database.executor_config_of(task.attributes))
        return None if settings.mode is Mode.OFF else settings


def _namespaces(kube_config: Any) -> list[str]:
    """Empty means all."""
    if not kube_config.multi_namespace_mode:
        return [kube_config.kube_namespace]
    return [name.strip() for name in kube_config.multi_namespace_mode_namespace_list or []]


def _is_pod_of(key: Any, task: v1.Task) -> bool:
    if not _database.is_task_key(key):
        return False
    if isinstance(key, TaskInstanceKey):
        return task.key == podherd.keys.airflow_executor(*key)
    return task.attributes.get("task_instance_id") == str(key)
