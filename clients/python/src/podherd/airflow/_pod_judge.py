"""podherd's part in one pod of an operator: its sidecars, its verdict, and what that changes."""

import math
import time
from dataclasses import dataclass
from functools import cache
from typing import Any

from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.providers.common.compat.sdk import AirflowException
from kubernetes.client.rest import ApiException

import podherd
from podherd import has_ended, is_failure, v1
from podherd.airflow import _inquiry, _outcomes, _sidecars, _stock
from podherd.airflow._cause import PodFailed, describe, printable
from podherd.airflow._judge import Judge, comes_of_missing_object, is_not_found, is_providers
from podherd.airflow._settings import CALL_TIMEOUT, Settings
from podherd.airflow._sidecars import Obstacle
from podherd.airflow._trigger import UID_KEY, verdict_in

_LOG_LINES = 20
_MAX_LOG_BYTES = 4096
_POLL_INTERVAL = 1.0


@dataclass(frozen=True)
class Ruling:
    """What takes the place of the provider's outcome. With neither field, that is a success."""

    error: Exception | None = None
    # The number of the infrastructure retry.
    retry: int | None = None


class PodJudge(Judge):
    def __init__(self, operator: Any, settings: Settings, context: Any, event: dict[str, Any] | None = None) -> None:
        """`event` is the trigger's, after a deferral."""
        super().__init__(operator, settings, context)
        self.event = event or {}
        self._inquiry: _inquiry.Inquiry[v1.Task] | None = None
        self._name: tuple[str, str] | None = (event["namespace"], event["name"]) if event else None
        self._uid: str = self.event.get(UID_KEY, "")
        self._task = verdict_in(self.event)
        self._has_asked = self._is_gone = False
        self._last_lines: list[str] = []
        self._has_seen_to_sidecars = self.event.get("status") == "timeout"
        self._asked_to_quit: set[str] = set()
        # The containers that were at work when the pod was deleted under them.
        self._interrupted: list[str] = []

    @property
    def verdict(self) -> v1.Task | None:
        return self._task if self._task and _outcomes.is_verdict(self._task) else None

    def follow(self, pod: Any) -> None:
        self._name = (pod.metadata.namespace, pod.metadata.name)
        self._uid = pod.metadata.uid or ""

    def can_never_start(self) -> bool:
        """The provider would wait for ever for a base container whose pod has failed without it."""
        pod = self._read_pod()
        if self.is_observing or not pod or pod.status.phase != "Failed" or self._base_has_exited(pod):
            return False
        self.learn()
        return self.verdict is not None

    def see_to_sidecars(self, provider_waits: bool) -> None:
        """Comes after the XCom is read. `provider_waits` says that the provider now waits for the whole pod to end."""
        if self._has_seen_to_sidecars:
            return
        self._has_seen_to_sidecars = True
        if not (task := self._wait_for_work()) or not provider_waits:
            return
        if self.is_observing:
            if planned := _sidecars.plan(self.client, task, CALL_TIMEOUT, self.log).planned:
                _stock.note_difference(self.log, f"stopped the sidecars {', '.join(planned)}, if they ran on")
        else:
            self._stop_sidecars(task)

    def judges_by_base(self, pod: Any) -> bool:
        """Whether the provider is to disregard the pod's other containers."""
        if self.is_observing or not self.verdict:
            return False
        return bool(self.operator.ignores_other_containers) or failed_only_by(pod, self._asked_to_quit)

    def learn(self) -> None:
        """Gets the verdict, once. It is best done before the provider deletes the pod."""
        if self._has_asked:
            return
        self._has_asked = self._has_seen_to_sidecars = True
        pod = self._read_pod()
        if not self._name:
            return
        self._is_gone = pod is None
        if not self.verdict:
            is_due = not pod or _is_ending(pod) or self._base_has_exited(pod)
            self._ask(has_ended, self.within_deadline() if is_due else 0)
        if self.verdict and is_failure(self.verdict) and self.operator.get_logs and not self.is_observing:
            self._last_lines = self._read_last_lines(self.verdict)

    def rule(self, error: Exception | None, retries_used: int) -> Ruling | None:
        """`error` is the provider's outcome. None lets that stand."""
        self.learn()
        ruling = self._ruling(error, retries_used)
        if not self.is_observing:
            self._tidy(ruling)
            return ruling
        if ruling and self._task and (ruling.retry or bool(ruling.error) != bool(error)):
            deed = "run the task again" if ruling.retry else "failed the task" if ruling.error else "passed the task"
            _stock.note_difference(self.log, f"{deed}. {describe(self._task)}")
        return None

    def wait_out_deletion(self) -> bool:
        """For a pod that is being deleted: whether it ends as a failure."""
        while (pod := self._read_pod()) and not self._base_has_exited(pod) and pod.status.phase != "Failed":
            if not (task := self._ask(has_ended, _POLL_INTERVAL)) or has_ended(task):
                break
        self._ask(has_ended, self.within_deadline())
        if not (self.verdict and is_failure(self.verdict)):
            return False
        self.log.info("Not attaching to an earlier try's pod. %s", describe(self.verdict))
        self._mark_checked()
        return True

    def wait_for_name(self) -> None:
        """The next pod may need this one's name."""
        while not self.operator.random_name_suffix and (pod := self._read_pod()) and pod.metadata.deletion_timestamp:
            time.sleep(_POLL_INTERVAL)

    def _ruling(self, error: Exception | None, retries_used: int) -> Ruling | None:
        if not (verdict := self.verdict):
            never_started = self._task and not self._task.started and not has_ended(self._task)
            return Ruling(self._failure(error)) if error and is_providers(error) and never_started else None
        if not is_failure(verdict):
            return self._ruling_on_success(verdict, error)
        if not _outcomes.was_cut_short(verdict):
            # `skip_on_exit_code`, a callback or a subclass may give a pod's own exit another meaning.
            has_own_error = verdict.exit_code and verdict.reason_container == self.operator.base_container_name
            is_reinterpreted = not is_providers(error) if error else has_own_error
            if is_reinterpreted:
                return None
        if retry := self.next_retry(verdict, verdict.labels, retries_used):
            return Ruling(retry=retry)
        return Ruling(self._failure(error))

    def _ruling_on_success(self, verdict: v1.Task, error: Exception | None) -> Ruling | None:
        if self._interrupted:
            names = ", ".join(self._interrupted)
            return Ruling(AirflowException(f"Pod {verdict.pod_name} is gone, and {names} had not succeeded"))
        # A pod that finished and was then deleted has done its work, unless that was to leave an XCom.
        if not (error and self._is_gone and comes_of_missing_object(error)) or self.operator.do_xcom_push:
            return None
        others = [each for each in verdict.containers if each.role == v1.CONTAINER_ROLE_SIDECAR]
        all_succeeded = all(each.HasField("exit_code") and not each.exit_code for each in others)
        return Ruling() if all_succeeded or self.operator.ignores_other_containers else None

    def _failure(self, error: Exception | None) -> PodFailed:
        assert self._task
        is_special = isinstance(error, AirflowException) and is_providers(error) and type(error) is not AirflowException
        cause: Any = type(error)
        kind = _also_a(cause) if is_special else PodFailed
        lines = [describe(self._task), *(["Its last lines:", *self._last_lines] if self._last_lines else [])]
        failure = kind("\n".join(lines))
        failure.task, failure.log_lines = self._task, self._last_lines
        return failure

    def _tidy(self, ruling: Ruling | None) -> None:
        """For a pod that the provider has left in place."""
        if not (verdict := self.verdict) or self._is_gone:
            return
        if ruling and is_failure(verdict):
            self._mark_checked()
        if not (_outcomes.lingering(verdict) and self._read_held_pod()):
            return
        # The XCom's sidecar has been told to exit, and no other is stopped before it has.
        timeout = self.within_deadline(CALL_TIMEOUT)
        if not (task := self._ask(lambda task: not _has_helper(task), timeout)):
            return
        plan = _sidecars.plan(self.client, task, timeout, self.log)
        if plan.planned and (self.operator.ignores_other_containers or not plan.obstacle):
            _sidecars.begin_to_stop(self.client, task, timeout, self.log)

    def _mark_checked(self) -> None:
        """Keeps the next try from attaching to the pod. Spark's own method fails on a copy that is out of date."""
        if pod := self._read_pod():
            KubernetesPodOperator.patch_already_checked(self.operator, pod, reraise=False)

    def _wait_for_work(self) -> v1.Task | None:
        """For a pod that outlives its base container: the verdict, once its main containers and helpers have ended."""
        while self._read_held_pod():
            task = self._ask(
                lambda task: has_ended(task) or _is_main_running_beside_another(task), self.within_deadline()
            )
            if not task:
                break
            is_working = _outcomes.has_working_helper(task) or _is_main_running_beside_another(task)
            if self.is_observing or not is_working:
                return self.verdict
            time.sleep(_POLL_INTERVAL)
        return None

    def _stop_sidecars(self, task: v1.Task) -> None:
        """Returns once they have stopped, or the provider may as well do the waiting."""
        settings, is_strict = self.settings, not self.operator.ignores_other_containers
        began = time.monotonic()
        flush_until = began + settings.flush_timeout
        give_up_at = math.inf if is_strict else began + settings.sidecar_timeout
        tried_with, obstacle = None, None
        while time.monotonic() < give_up_at and (pod := self._read_held_pod()):
            running = _running_containers(pod)
            is_flush_over = time.monotonic() >= flush_until
            # podherd reads the pod anew for each attempt, and would refuse again while nothing has changed.
            if (running, is_flush_over) != tried_with and obstacle is not Obstacle.FAILURE:
                tried_with = (running, is_flush_over)
                attempt = _sidecars.stop(
                    self.client, task, settings.sidecar_timeout, self.log, is_flush_over=is_flush_over
                )
                self._asked_to_quit |= attempt.asked
                obstacle = attempt.obstacle
                if is_strict and obstacle in (None, Obstacle.FAILURE):
                    return
                if not obstacle:
                    continue
                limit = min(flush_until if obstacle is Obstacle.UNFLUSHED_DATA else math.inf, give_up_at)
                how_long = "" if limit == math.inf else f" up to {max(limit - time.monotonic(), 0):.0f} s"
                self.log.info("Waiting%s for %s: %s", how_long, obstacle.value, ", ".join(running))
            time.sleep(_POLL_INTERVAL)
        if is_strict and obstacle is Obstacle.UNKNOWN_CONTAINER and tried_with:
            self._note_interrupted(tried_with[0])

    def _note_interrupted(self, names: list[str]) -> None:
        """After a deferral, the provider takes a pod that goes while it waits for a success."""
        if self._read_pod() is None and (task := self._ask(lambda task: task.pod_deleted, self.within_deadline())):
            done = {each.name for each in task.containers if each.HasField("exit_code") and not each.exit_code}
            self._interrupted = [name for name in names if name not in done]

    def _ask(self, is_done: Any, patience: float) -> v1.Task | None:
        if not self._name:
            return None
        if not self._inquiry:
            fallback_after = min(self.settings.fallback_after, self.time_left() / 2)
            self._inquiry = _inquiry.about_pod(self.client, *self._name, self._uid, fallback_after)
        task = self._inquiry.wait(is_done, patience)
        self.note_fallback(self._inquiry)
        # A pod that went before its UID was read is known only by its name, which another may have had.
        if task and not self._uid and not self._is_of_this_task(task):
            return None
        # A verdict stays, whatever a podherd says that has restarted without its memory.
        if task and (not self.verdict or self.verdict.state == task.state):
            self._task = task
        return task

    def _is_of_this_task(self, task: v1.Task) -> bool:
        ti = self.context["ti"]
        created = task.history[0].time.ToSeconds() if task.history else 0
        is_new = self.event or created >= int(ti.start_date.timestamp()) - 1
        return bool(is_new) and task.labels.get("try_number") == str(ti.try_number)

    def _read_pod(self) -> Any:
        """From the API server. None if it is gone."""
        # A subclass, such as Spark's, can bring its own pod.
        if not self._name and self.operator.pod:
            self.follow(self.operator.pod)
        if not self._name:
            return None
        namespace, name = self._name
        if not self._uid and (seen := self.operator.remote_pod) and seen.metadata.name == name:
            self._uid = seen.metadata.uid
        try:
            pod = self.operator.client.read_namespaced_pod(name, namespace)
        except ApiException as error:
            if is_not_found(error):
                return None
            raise
        self._uid = self._uid or pod.metadata.uid
        return pod if pod.metadata.uid == self._uid else None

    def _read_held_pod(self) -> Any:
        """The pod, while only its other containers keep it running."""
        pod = self._read_pod()
        is_held = pod and pod.status.phase == "Running" and not _is_ending(pod) and self._base_has_exited(pod)
        return pod if is_held else None

    def _base_has_exited(self, pod: Any) -> bool:
        statuses = pod.status.container_statuses or []
        return any(each.name == self.operator.base_container_name and each.state.terminated for each in statuses)

    def _read_last_lines(self, task: v1.Task) -> list[str]:
        """Of the container that decided, from the kubelet or as podherd kept them."""
        log, timeout = b"", self.within_deadline(CALL_TIMEOUT)
        try:
            for piece in self.client.get_task_logs(
                namespace=task.namespace, pod_name=task.pod_name, uid=task.uid, tail_lines=_LOG_LINES, timeout=timeout
            ):
                log = (log + piece.data)[-_MAX_LOG_BYTES:]
        except podherd.Error as error:
            self.log.info("podherd has no log lines to add: %s", printable(str(error)))
        return [printable(line) for line in log.decode(errors="replace").splitlines()]


def failed_only_by(pod: Any, stopped: set[str]) -> bool:
    """Whether the pod failed, and only by the exit codes of sidecars that were told to quit."""
    if not (pod and pod.status and pod.status.phase == "Failed"):
        return False
    exits = {each.name: each.state.terminated for each in pod.status.container_statuses or []}
    failed = {name for name, exit in exits.items() if exit is None or exit.exit_code}
    return bool(failed) and failed <= stopped


def _is_ending(pod: Any) -> bool:
    return bool(pod.metadata.deletion_timestamp) or pod.status.phase in ("Succeeded", "Failed")


def _running_containers(pod: Any) -> list[str]:
    return [each.name for each in pod.status.container_statuses if not each.state.terminated]


def _has_helper(task: v1.Task) -> bool:
    return any(each.role == v1.CONTAINER_ROLE_HELPER for each in _outcomes.lingering(task))


def _is_main_running_beside_another(task: v1.Task) -> bool:
    """An annotation can name main containers besides the base, which has ended."""
    states = {each.state for each in task.containers if each.role == v1.CONTAINER_ROLE_MAIN}
    return {v1.CONTAINER_STATE_RUNNING, v1.CONTAINER_STATE_TERMINATED} <= states


@cache
def _also_a(kind: type) -> type[PodFailed]:
    """A subclass that catches one of the provider's own exceptions still catches it."""
    return type(PodFailed.__name__, (PodFailed, kind), {"__module__": PodFailed.__module__})
