"""What is particular to a watch on Jobs."""

from collections.abc import Iterable

from podherd import v1
from podherd._events import JobAmended, JobEnded, JobEvent, JobRemoved, JobUpdated
from podherd._tracker import Tracker


class JobTracker(Tracker[v1.Job, JobEvent]):
    watch_call, get_call, list_call = "WatchJobStates", "GetJob", "ListJobs"
    _updated, _ended, _amended, _removed = JobUpdated, JobEnded, JobAmended, JobRemoved

    def __init__(self, request: v1.WatchJobStatesRequest, unfinished: Iterable[v1.Job], remember: int) -> None:
        super().__init__(request, unfinished, remember)
        if not all(job.uid and job.namespace and job.name for job in self._open.values()):
            raise ValueError("each Job in unfinished needs its uid, namespace and name")

    def lookup(self, item: v1.Job) -> v1.GetJobRequest:
        return v1.GetJobRequest(cluster=self._request.cluster, uid=item.uid, namespace=item.namespace, name=item.name)

    def item_of(self, response: v1.WatchJobStatesResponse | v1.GetJobResponse) -> v1.Job:
        return response.job

    def items_of(self, page: v1.ListJobsResponse | v1.JobBatch) -> Iterable[v1.Job]:
        return page.jobs

    def _listing(self, item: v1.Job) -> v1.ListJobsRequest:
        return v1.ListJobsRequest(namespaces=[item.namespace], names=[item.name])

    def _explain_loss(self, item: v1.Job) -> None:
        item.reason, item.job_deleted = "JobNotFound", True
        item.message = "the Job vanished while the watch was down, and podherd has no record of it"

    def _is_deleted(self, item: v1.Job) -> bool:
        return item.job_deleted

    def _describe(self, item: v1.Job) -> str:
        return f"Job {item.namespace}/{item.name}"
