"""What is particular to a watch on tasks."""

from collections.abc import Iterable, Sequence

from podherd import v1
from podherd._events import Amended, Ended, Event, Missing, Removed, Updated
from podherd._tracker import Tracker, WatchRequest, WatchResponse


class TaskTracker(Tracker[v1.Task, Event]):
    watch_call, get_call, list_call = "WatchTaskStates", "GetTask", "ListTasks"
    _updated, _ended, _amended, _removed = Updated, Ended, Amended, Removed
    _request: v1.WatchTaskStatesRequest

    def __init__(self, request: v1.WatchTaskStatesRequest, unfinished: Iterable[v1.Task], remember: int) -> None:
        super().__init__(request, unfinished, remember)
        if not all(task.uid and task.namespace and task.pod_name for task in self._open.values()):
            raise ValueError("each task in unfinished needs its uid, namespace and pod_name")
        self._expected = set(request.expected_keys)

    def connecting(self) -> WatchRequest:
        self._request.expected_keys[:] = sorted(self._expected)
        return super().connecting()

    def received(self, message: WatchResponse) -> Sequence[Event]:
        events = super().received(message)
        assert isinstance(message, v1.WatchTaskStatesResponse)
        if message.HasField("missing") and message.missing.key in self._expected:
            self._expected.remove(message.missing.key)
            return [Missing(message.missing.key)]
        return events

    def lookup(self, item: v1.Task) -> v1.GetTaskRequest:
        return v1.GetTaskRequest(
            cluster=self._request.cluster, uid=item.uid, namespace=item.namespace, pod_name=item.pod_name
        )

    def item_of(self, response: v1.WatchTaskStatesResponse | v1.GetTaskResponse) -> v1.Task:
        return response.task

    def items_of(self, page: v1.ListTasksResponse | v1.TaskBatch) -> Iterable[v1.Task]:
        return page.tasks

    def _listing(self, item: v1.Task) -> v1.ListTasksRequest:
        return v1.ListTasksRequest(namespaces=[item.namespace], keys=[item.key])

    def _explain_loss(self, item: v1.Task) -> None:
        item.reason, item.reason_container, item.pod_deleted = "PodNotFound", "", True
        item.message = "the pod vanished while the watch was down, and podherd has no record of it"

    def _is_deleted(self, item: v1.Task) -> bool:
        return item.pod_deleted

    def _describe(self, item: v1.Task) -> str:
        return f"pod {item.namespace}/{item.pod_name}"

    def _observe(self, item: v1.Task) -> list[Event]:
        self._expected.discard(item.key)
        return super()._observe(item)
