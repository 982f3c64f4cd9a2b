"""The Job operator. It overrides only public methods, and each of them runs the provider's."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import cached_property, partial
from typing import Any

from airflow.providers.cncf.kubernetes.operators.job import KubernetesJobOperator
from airflow.providers.common.compat.sdk import TaskDeferred
from kubernetes.client.rest import ApiException

import podherd
from podherd import has_ended, is_failure, v1
from podherd.airflow import _inquiry, _judge, _outcomes, _private, _stock
from podherd.airflow._cause import JobFailed, describe
from podherd.airflow._judge import Judge, comes_of_missing_object, is_not_found, is_providers
from podherd.airflow._settings import Settings

# The Job's trigger passes nothing of the operator's back, but it does pass the Job.
_RETRIES_ANNOTATION = "podherd.dev/infrastructure-retry"


class PodherdKubernetesJobOperator(KubernetesJobOperator):  # type: ignore[misc]
    """A KubernetesJobOperator that takes the Job's verdict from podherd. A subclass puts it last among its bases."""

    # In `mode = observe`, why the policy would otherwise not touch this class.
    podherd_leaves_alone = ""

    job: Any
    _podherd_uid = ""
    _podherd_retries = 0
    _podherd_is_killed = False

    @cached_property
    def _podherd_settings(self) -> Settings | None:
        return _judge.settings_of(self)

    def execute(self, context: Any) -> Any:
        run = partial(super().execute, context)
        if not (self.wait_until_job_complete and self._podherd_settings):
            return run()
        self.job = None
        start_over = partial(PodherdKubernetesJobOperator.execute, self, context)
        try:
            return self._judged(context, run, self._job_metadata, start_over)
        except TaskDeferred:
            if self._can_do_without_event():
                # Only XComs outlast a trigger's failure. The provider overwrites this one with the finished Job.
                with _stock.contained(self.log, "note the Job"):
                    context["ti"].xcom_push(key="job", value=self.job.to_dict() | {"metadata": self._job_metadata()})
            raise

    def execute_complete(self, context: Any, event: dict[str, Any], **kwargs: Any) -> Any:
        run = partial(super().execute_complete, context, event, **kwargs)
        metadata = (event.get("job") or {}).get("metadata")
        if not (metadata and self._podherd_settings):
            return run()
        return self._judged_after_deferral(context, run, metadata)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Any) -> Any:
        """The trigger fails if a time to live removes the Job between two polls. Airflow then calls nothing else."""
        run = partial(super().resume_execution, next_method, next_kwargs, context)
        metadata = None
        if _private.is_trigger_failure_by_404(next_method, next_kwargs) and self._can_do_without_event():
            with _stock.contained(self.log, "recall the Job"):
                ti = context["ti"]
                job = ti.xcom_pull(task_ids=ti.task_id, key="job", map_indexes=ti.map_index)
                metadata = job and job["metadata"]
        if not metadata:
            return run()
        return self._judged_after_deferral(context, run, metadata, has_trigger_failed=True)

    def create_job(self, job_request_obj: Any) -> Any:
        if self._podherd_retries:
            count = {_RETRIES_ANNOTATION: str(self._podherd_retries)}
            job_request_obj.metadata.annotations = (job_request_obj.metadata.annotations or {}) | count
        job = super().create_job(job_request_obj)
        # The provider discards the Job that the API server gave back, and a time to live can remove it at its end.
        self._podherd_uid = ""
        if self.wait_until_job_complete and self._podherd_settings:
            with _stock.contained(self.log, "read the Job's UID"):
                self._podherd_uid = _read_uid(self, job.metadata.namespace, job.metadata.name)
        return job

    def on_kill(self) -> None:
        self._podherd_is_killed = True
        super().on_kill()

    def _job_metadata(self) -> dict[str, Any] | None:
        if not self.job:
            return None
        return {**self.job.metadata.to_dict(), "uid": self.job.metadata.uid or self._podherd_uid}

    def _can_do_without_event(self) -> bool:
        """A subclass's `execute_complete` may do part of the work, which a verdict does not replace."""
        owners = {base for base in type(self).__mro__ if "execute_complete" in vars(base)}
        return owners == {PodherdKubernetesJobOperator, KubernetesJobOperator} and bool(self._podherd_settings)

    def _judged_after_deferral(
        self, context: Any, run: Callable[[], Any], metadata: dict[str, Any], has_trigger_failed: bool = False
    ) -> Any:
        used = (metadata.get("annotations") or {}).get(_RETRIES_ANNOTATION, "")
        self._podherd_retries = int(used) if used.isdecimal() else 0
        # This is a new object, which no `execute` has prepared.
        return self._judged(context, run, lambda: metadata, partial(self.execute, context), has_trigger_failed)

    def _judged(
        self,
        context: Any,
        run: Callable[[], Any],
        job_metadata: Callable[[], Any],
        start_over: Callable[[], Any],
        has_trigger_failed: bool = False,
    ) -> Any:
        """Runs the provider's code, and then lets the verdict amend its outcome."""
        assert self._podherd_settings
        result = error = verdict = retry = None
        try:
            result = run()
        except Exception as raised:
            error = raised
        with closing(JobJudge(self, self._podherd_settings, context)) as judge:
            # Whoever cleared the task or set its state has decided.
            if not self._podherd_is_killed and (metadata := job_metadata()):
                with _stock.contained(self.log, "judge the Job"):
                    verdict = judge.amending_verdict(metadata, error, self._podherd_retries, has_trigger_failed)
            if verdict and is_failure(verdict):
                with _stock.contained(self.log, "make way for another Job"):
                    retry = judge.make_way_for_retry(verdict, self._podherd_retries)
        if retry:
            self._podherd_retries = retry
            return start_over()
        if verdict and is_failure(verdict):
            failure = JobFailed(describe(verdict))
            failure.job = verdict
            raise failure from error
        if error and not verdict:
            raise error
        return result


class JobJudge(Judge):
    def amending_verdict(
        self, metadata: dict[str, Any], error: Exception | None, retries_used: int, has_trigger_failed: bool
    ) -> v1.Job | None:
        """The verdict, if it takes the place of the provider's outcome, which is `error`."""
        if error and not (has_trigger_failed or is_providers(error)):
            return None
        verdict = self._ask(metadata)
        if not verdict or not _outcomes.is_verdict(verdict):
            return None
        # The provider follows the Job's first pods, and fails if one was lost, though another took its place.
        is_rescued = error and (has_trigger_failed or comes_of_missing_object(error)) and not self.operator.do_xcom_push
        if not is_failure(verdict) and not (is_rescued and verdict.state == v1.TASK_STATE_SUCCEEDED):
            return None
        if not self.is_observing:
            if not is_failure(verdict) and self.operator.job:
                self.context["ti"].xcom_push(key="job", value=self.operator.job.to_dict())
            return verdict
        if self._next_retry(verdict, retries_used):
            _stock.note_difference(self.log, f"run the task again. {describe(verdict)}")
        elif is_failure(verdict) != bool(error):
            _stock.note_difference(self.log, f"{'passed' if error else 'failed'} the task. {describe(verdict)}")
        return None

    def make_way_for_retry(self, verdict: v1.Job, retries_used: int) -> int | None:
        """The number of the infrastructure retry, if one is due. The provider would find the old Job's pods."""
        if not (retry := self._next_retry(verdict, retries_used)):
            return None
        options = {"propagationPolicy": "Foreground", "preconditions": {"uid": verdict.uid}}
        try:
            self.operator.job_client.delete_namespaced_job(verdict.name, verdict.namespace, body=options)
        except ApiException as error:
            if not is_not_found(error):
                raise
        self.announce_retry(verdict, retry)
        while _read_uid(self.operator, verdict.namespace, verdict.name) == verdict.uid:
            time.sleep(1)
        return retry

    def _next_retry(self, verdict: v1.Job, retries_used: int) -> int | None:
        if not verdict.retryable:
            return None
        try:
            labels = dict(self.client.get_task(namespace=verdict.namespace, uid=verdict.deciding_task_uid).task.labels)
        except podherd.Error:
            labels = {}
        return self.next_retry(verdict, labels, retries_used)

    def _ask(self, metadata: dict[str, Any]) -> v1.Job | None:
        namespace, name = metadata["namespace"], metadata["name"]
        # Without its UID, a Job can't be told from an earlier one of its name.
        if not (uid := metadata.get("uid") or _read_uid(self.operator, namespace, name)):
            return None
        fallback_after = min(self.settings.fallback_after, self.time_left() / 2)
        inquiry = _inquiry.about_job(self.client, namespace, name, uid, fallback_after)
        job = inquiry.wait(has_ended, self.within_deadline())
        self.note_fallback(inquiry)
        return job


def _read_uid(operator: Any, namespace: str, name: str) -> str:
    """Empty if the Job is gone."""
    try:
        return str(operator.job_client.read_namespaced_job_status(name, namespace).metadata.uid)
    except ApiException as error:
        if is_not_found(error):
            return ""
        raise
