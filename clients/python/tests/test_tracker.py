"""The watch's decisions, with no server."""

import pytest

import podherd
from podherd import Amended, Ended, Health, Missing, Removed, Synced, Updated, v1
from podherd._task_tracker import TaskTracker

RUNNING, SUCCEEDED, KILLED = v1.TASK_STATE_RUNNING, v1.TASK_STATE_SUCCEEDED, v1.TASK_STATE_KILLED


def task(uid, state=RUNNING, **fields):
    return v1.Task(uid=uid, key=uid, namespace="batch", pod_name=f"pod-{uid}", state=state, **fields)


def tracker(*unfinished, remember=10, **request):
    return TaskTracker(v1.WatchTaskStatesRequest(**request), unfinished, remember)


def send(watch, **event):
    return watch.received(v1.WatchTaskStatesResponse(**event)) + watch.caught_up()


def resnapshot(watch, *tasks):
    send(watch, reset={})
    return [event for each in tasks for event in send(watch, task=each)] + send(watch, synced={})


def test_an_ending_is_reported_once_and_its_verdict_never_changes():
    watch, ended = tracker(), task("a", SUCCEEDED)
    assert send(watch, task=ended) == [Ended(ended)]
    assert send(watch, task=ended) == [Amended(ended)]
    assert resnapshot(watch, task("a"), task("a", KILLED)) == [Synced()]
    assert resnapshot(watch, ended) == [Amended(ended), Synced()]


def test_a_state_does_not_move_backward_across_a_reset():
    watch = tracker()
    send(watch, task=task("a"))
    assert resnapshot(watch, task("a", v1.TASK_STATE_PENDING)) == [Synced()]


def test_memory_is_bounded_but_an_existing_pod_is_never_forgotten():
    watch, kept = tracker(remember=2), task("kept", SUCCEEDED)
    send(watch, task=kept)
    gone = [task(str(number), SUCCEEDED, pod_deleted=True) for number in range(5)]
    for each in gone:
        send(watch, task=each)
    kinds = [type(event) for event in resnapshot(watch, kept, gone[4], gone[3], gone[0])]
    assert kinds == [Amended, Amended, Amended, Ended, Synced]


def test_ended_tasks_that_leave_or_vanish_count_towards_the_bound():
    watch = tracker()
    for uid in "abc":
        send(watch, task=task(uid, SUCCEEDED))
    assert send(watch, removed={"uid": "a"}) == []
    resnapshot(watch, task("c", SUCCEEDED))
    assert watch._verdicts.present() == {"c"}


def test_only_unfinished_tasks_that_a_whole_snapshot_lacks_are_looked_up():
    watch = tracker(cluster="east")
    for each in (task("shown"), task("ended", SUCCEEDED), task("absent")):
        send(watch, task=each)
    send(watch, reset={})
    send(watch, heartbeat={"live": True})
    assert watch.next_lookup() is None
    assert Synced() not in resnapshot(watch, task("shown"))
    absent = watch.next_lookup()
    assert watch.lookup(absent) == v1.GetTaskRequest(
        cluster="east", uid="absent", namespace="batch", pod_name="pod-absent"
    )
    [ended] = watch.lost(absent)
    assert (ended.task.state, ended.task.reason, absent.state) == (v1.TASK_STATE_LOST, "PodNotFound", RUNNING)
    assert (watch.next_lookup(), watch.caught_up()) == (None, [Synced()])


def test_a_lookup_that_fails_loses_nothing_and_goes_last_at_the_next_heartbeat():
    watch = tracker(task("a"), task("b"))
    send(watch, synced={})
    watch.lookup_failed(watch.next_lookup(), podherd.Unavailable("stale"))
    assert (watch.next_lookup(), watch.caught_up()) == (None, [])
    send(watch, heartbeat={"live": True})
    assert watch.found(watch.next_lookup(), is_selected=False) == [Removed(task("b"))]
    assert watch.found(watch.next_lookup(), is_selected=True) == [Updated(task("a"))]
    assert watch.caught_up() == [Synced()]


@pytest.mark.parametrize("kind", [podherd.InvalidArgument, podherd.PermissionDenied, podherd.Unauthenticated])
def test_a_refusal_is_raised(kind):
    with pytest.raises(kind):
        tracker().disconnected(kind("no"), now=0)
    with pytest.raises(kind):
        tracker(task("a")).lookup_failed(task("a"), kind("no"))


@pytest.mark.parametrize("error", [podherd.Unauthenticated("expired"), podherd.ConfigurationError("empty")])
def test_bad_credentials_get_a_minute_each_time_once_the_watch_was_accepted(error):
    watch = tracker()
    with pytest.raises(type(error)):
        watch.disconnected(error, now=0)
    for start in (100, 200):
        send(watch, heartbeat={"live": True})
        assert watch.disconnected(error, start) == [Health(False, str(error))]
        watch.connecting()
        assert watch.disconnected(error, start + 59) == []
    with pytest.raises(type(error)):
        watch.disconnected(error, now=260)


def test_a_new_call_has_the_last_token_and_only_the_keys_still_expected():
    watch = tracker(expected_keys=["a", "b", "c"])
    send(watch, task=task("a"))
    assert send(watch, missing={"key": "b"}) == [Missing("b")]
    assert send(watch, resume_token="of an unknown event") == []
    assert watch.connecting() == v1.WatchTaskStatesRequest(
        expected_keys=["c"], resume_token="of an unknown event", allow_batches=True
    )


def test_a_batch_counts_as_its_tasks_one_by_one():
    tasks = [task("a"), task("b"), task("a", SUCCEEDED), task("a", SUCCEEDED, pod_deleted=True), task("a")]
    watch = tracker(task("b"), expected_keys=["a", "c"])
    events = send(watch, batch={"tasks": tasks})
    assert events == [Updated(tasks[0]), Updated(tasks[1]), Ended(tasks[2]), Amended(tasks[3])]
    assert send(watch, synced={}) == [Synced()]
    assert watch.connecting().expected_keys == ["c"]


def test_a_task_does_not_hold_on_to_its_batch():
    message = v1.WatchTaskStatesResponse(batch={"tasks": [task("a")]})
    [event] = tracker().received(message)
    message.batch.tasks[0].key = "changed"
    assert event.task == task("a")


def test_delays_grow_to_a_bound_until_a_heartbeat():
    watch = tracker()
    delays = [watch.next_delay() for _ in range(20)]
    assert delays[0] <= 0.1
    assert 2.5 <= delays[-1] <= 5
    send(watch, heartbeat={"live": True, "interval": {"seconds": 2}})
    assert watch.next_delay() <= 0.1
    assert watch.patience == 6


def test_patience_grows_until_a_slow_server_has_told_its_interval():
    watch = tracker()
    watch.fell_silent()
    assert watch.patience == 30
    send(watch, synced={})
    watch.fell_silent()
    assert watch.patience == 60
