"""Both clients against a real podherd and API server."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import podherd
from podherd import keys, v1
from support.clients import Recorder
from support.cluster import exited, running
from support.waiting import eventually

KYUUBI = {"kyuubi-unique-tag": "batch-1", "spark-app-selector": "app"}


def test_tasks_are_listed_in_pages_got_and_killed(client, space):
    uids = {space.start(f"task-{number}") for number in range(3)}
    eventually("the tasks", lambda: {t.uid for t in client.list_tasks(namespaces=[space.name], page_size=2)} == uids)
    killed = client.kill_task(namespace=space.name, key="task-0", grace_period=0, reason="not needed")
    assert killed.reason == "Cancelled"
    assert client.wait_for("task-0", namespace=space.name).state == v1.TASK_STATE_KILLED
    assert "not needed" in client.get_task(uid=killed.uid).task.message


def test_errors_are_typed_and_carry_the_reason(client, server, space):
    with pytest.raises(podherd.NotFound) as raised:
        client.get_task(namespace=space.name, pod_name="absent")
    assert (raised.value.code, raised.value.reason) == (grpc.StatusCode.NOT_FOUND, "TASK_NOT_FOUND")
    with pytest.raises(podherd.InvalidArgument) as raised:
        list(client.watch(label_selector="a in ("))
    assert (raised.value.reason, raised.value.field) == ("INVALID_FIELD", "label_selector")
    server.kill()
    with pytest.raises(podherd.Unavailable):
        client.get_server_info()


def test_a_sidecar_is_stopped_only_after_the_work(client, space):
    space.start("held", "istio-proxy")
    with pytest.raises(podherd.FailedPrecondition) as raised:
        list(client.shutdown_sidecar(space.name, "held"))
    assert raised.value.reason == "WORK_NOT_DONE"
    space.report("held", "Running", {"base": exited(0), "istio-proxy": running()})
    steps = [step.step for step in client.shutdown_sidecar(space.name, "held", dry_run=True)]
    assert steps == [v1.SIDECAR_STEP_PLANNED, v1.SIDECAR_STEP_DONE]


def test_a_drain_is_listed_cancelled_and_resumed(client, space, caplog):
    space.start("busy")
    next(step for step in client.drain_node(space.node) if step.step == v1.DRAIN_STEP_WAITING)
    eventually("the drain", lambda: space.node in [drain.node for drain in client.list_drains()])
    assert client.cancel_drain(space.node).state == v1.DRAIN_STATE_CANCELLED
    space.report_node_ready()
    assert list(client.resume_nodes([space.node], timeout=60))[-1].step == v1.RESUME_STEP_DONE
    assert "never iterated" not in caplog.text


def test_a_roll_is_listed_cancelled_and_done_again_with_a_policy(client, space):
    space.start("busy", labels={"kind": "batch"})
    steps = client.drain_nodes([space.node], max_unavailable=2)
    roll_id = next(step.roll_id for step in steps if step.reason == "RunningTask")
    assert {roll.id: roll.request.max_unavailable for roll in client.list_rolls()}[roll_id] == "2"
    client.cancel_drain(roll_id=roll_id)
    assert {roll.id: roll.state for roll in client.list_rolls()}[roll_id] == v1.ROLL_STATE_CANCELLED
    evict = v1.WorkPolicy(label_selector="kind=batch", wait_at_most={})
    assert "Evict" in [step.reason for step in client.drain_nodes([space.node], policies=[evict], dry_run=True)]


def test_a_diagnosis_lists_podherds_permissions(client, space):
    assert any("pods" in it.permission and it.allowed for it in client.diagnose(space.name).server_permissions)


def test_wait_for_gives_the_newest_pod_of_a_key(client, space):
    watch = Recorder(client.watch(namespaces=[space.name]))
    first = space.start("first", labels=KYUUBI)
    space.finish("first", 1)
    second = space.start("second", labels=KYUUBI)
    watch.until_task(podherd.Updated, "second")
    assert client.wait_for("batch-1", namespace=space.name, uid=first).reason == "Error"
    with pytest.raises(podherd.DeadlineExceeded):
        client.wait_for("batch-1", namespace=space.name, timeout=0.3)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.wait_for, "batch-1", namespace=space.name, timeout=90)
        space.finish("second")
        assert (waiting.result().uid, waiting.result().state) == (second, v1.TASK_STATE_SUCCEEDED)


def test_a_uid_of_none_is_no_uid(client, space, jobs):
    uid = space.start("task", labels=KYUUBI)
    space.finish("task")
    assert client.wait_for("batch-1", namespace=space.name, uid=None, timeout=60).uid == uid
    uid = jobs.create("job")
    jobs.finish("job")
    assert client.wait_for_job("job", namespace=space.name, uid=None, timeout=60).uid == uid


def test_wait_for_gives_up_on_a_key_with_no_pod(serve, connect, space):
    client = connect(serve(watch={"missing_after": "10ms"}).address)
    with pytest.raises(podherd.NotFound):
        client.wait_for("absent", namespace=space.name)


def test_wait_for_gives_up_on_a_uid_or_a_pod_name_that_never_appears(client, space):
    space.start("task")
    space.finish("task")
    for name in ({"key": "task", "uid": "absent"}, {"pod_name": "task", "uid": "absent"}, {"pod_name": "absent"}):
        with pytest.raises(podherd.NotFound):
            client.wait_for(namespace=space.name, timeout=30, **name)


@pytest.mark.parametrize("name", [{"key": "task"}, {"pod_name": "task"}])
def test_a_wait_never_takes_an_earlier_pods_verdict(client, server, space, name):
    old = space.start("task")
    space.finish("task")
    assert client.wait_for(uid=old, timeout=90).state == v1.TASK_STATE_SUCCEEDED
    server.process.send_signal(signal.SIGSTOP)
    space.delete("task")
    new = space.start("task")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.wait_for, namespace=space.name, timeout=90, **name)
        server.process.send_signal(signal.SIGCONT)
        space.finish("task", 1)
        assert (waiting.result().uid, waiting.result().state) == (new, v1.TASK_STATE_FAILED)


def test_a_wait_finds_a_task_that_has_left_memory(serve, connect, space, tmp_path):
    server = serve(data_dir=str(tmp_path), tasks={"retention": "1s", "history": "1h"}).ready()
    client = connect(server.address)
    uid = space.start("task")
    space.finish("task")
    client.wait_for(uid=uid, timeout=90)
    space.delete("task")
    eventually("the task to leave memory", lambda: not list(client.list_tasks(namespaces=[space.name])))
    for name in ({"uid": uid}, {"uid": uid, "key": "task"}):
        assert client.wait_for(namespace=space.name, timeout=30, **name).state == v1.TASK_STATE_SUCCEEDED


def test_a_wait_that_times_out_names_the_outage(client, server, space, caplog):
    server.kill()
    for wait in (client.wait_for, client.wait_for_job):
        caplog.clear()
        with pytest.raises(podherd.DeadlineExceeded, match=r"not seen to end in time: .*UNAVAILABLE"):
            wait("task", namespace=space.name, timeout=1)
        assert caplog.text.count("keeps trying") == 1


@pytest.mark.parametrize("kind", [podherd.Client, podherd.aio.Client])
@pytest.mark.parametrize(
    ("method", "arguments"),
    [("drain_node", ["n"]), ("drain_nodes", [["n"]]), ("resume_nodes", [["n"]]), ("shutdown_sidecar", ["ns", "pod"])],
)
def test_a_call_that_is_never_iterated_says_so(kind, method, arguments, caplog):
    async def forget():
        client = kind("127.0.0.1:1")
        getattr(client, method)(*arguments)
        if closing := client.close():
            await closing

    with pytest.warns(RuntimeWarning, match=rf"{method}\(\) was never iterated") as warned:
        asyncio.run(forget())
    assert [warning.filename for warning in warned if warning.category is RuntimeWarning] == [__file__]
    assert "never iterated" in caplog.text


def test_built_keys_are_the_servers(server, space):
    ids = {"dag_id": "d", "task_id": "t", "run_id": "r", "try_number": "2"}
    spark = {"spark-role": "executor", "spark-app-selector": "app", "spark-exec-id": "0"}
    flyte = {"flyte.org/managed": "true", "run": "r", "action": "a", "attempt": "1"}
    job = {"batch.kubernetes.io/job-name": "j", "batch.kubernetes.io/controller-uid": "u"}
    cases = {
        keys.airflow_executor("d", "t", "r", 2, 0): ({"kubernetes_executor": "True"}, ids | {"map_index": "0"}),
        keys.airflow_pod_operator("d", "t", "r", 2): (ids | {"kubernetes_pod_operator": "True"}, {}),
        keys.spark("app"): ({"spark-role": "driver", "spark-app-selector": "app"}, {}),
        keys.spark("app", 0): (spark, {}),
        keys.flyte("r", "a", 1): (flyte, {}),
        keys.job("u"): (job, {}),
        keys.job("u", 0): (job, {"batch.kubernetes.io/job-completion-index": "0"}),
    }
    with podherd.Client(server.address) as client:
        for number, (key, (labels, annotations)) in enumerate(cases.items()):
            space.start(f"pod-{number}", labels=labels, annotations=annotations)
            assert client.get_task(namespace=space.name, pod_name=f"pod-{number}").task.key == key


def test_a_task_without_a_log_is_told_from_no_task(client, space):
    space.start("gone")
    client.kill_task(namespace=space.name, pod_name="gone", grace_period=0)
    eventually("the pod to go", lambda: client.get_task(namespace=space.name, pod_name="gone").task.pod_deleted)
    with pytest.raises(podherd.NoLog) as raised:
        list(client.get_task_logs(namespace=space.name, pod_name="gone"))
    assert (raised.value.code, raised.value.reason) == (grpc.StatusCode.NOT_FOUND, "NO_LOG")
    with pytest.raises(podherd.NotFound) as raised:
        list(client.get_task_logs(namespace=space.name, pod_name="absent"))
    assert (type(raised.value), raised.value.reason) == (podherd.NotFound, "TASK_NOT_FOUND")
