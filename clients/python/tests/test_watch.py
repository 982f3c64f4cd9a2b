"""Both watches through faults of a real podherd."""

import asyncio
import gc
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path
from unittest.mock import patch

import podherd
from podherd import Amended, Ended, Health, Removed, Synced, Updated, v1
from podherd._tracker import Tracker
from support.clients import BlockingAio, Recorder, until_heartbeat
from support.waiting import PATIENCE, eventually

MINE = {"owner": "me"}


def test_every_ending_arrives_once_when_podherd_is_killed_and_restarted(client, server, space):
    watch = Recorder(client.watch(namespaces=[space.name], label_selector="owner=me"))
    for name in ["before", "gone-before", "during", "vanishes", "replaced", "leaves", "ends-and-leaves", "after"]:
        space.start(name, labels=MINE)
    space.finish("before")
    space.finish("gone-before", 1)
    watch.until_task(Ended, "gone-before")
    space.delete("gone-before")
    watch.until_task(Amended, "gone-before", lambda task: task.pod_deleted)

    server.kill()
    space.finish("during", 3)
    space.delete("vanishes")
    space.delete("replaced")
    space.start("replaced", labels=MINE)
    space.finish("replaced")
    space.finish("ends-and-leaves")
    for name in ("leaves", "ends-and-leaves"):
        space.label(name, {"owner": "another"})
    eventually("the outage to show", lambda: any(not health.live for health in watch.of(Health)))
    synced = len(watch.of(Synced))
    server.start()
    watch.until(Synced, synced + 1)
    space.delete("before")
    space.finish("after")
    watch.until_task(Ended, "after")

    assert watch.endings() == [
        ("after", "Completed"),
        ("before", "Completed"),
        ("during", "Error"),
        ("ends-and-leaves", "Completed"),
        ("gone-before", "Error"),
        ("replaced", "Completed"),
        ("replaced", "PodNotFound"),
        ("vanishes", "PodNotFound"),
    ]
    assert [event.task.pod_name for event in watch.of(Removed)] == ["leaves"]
    eventually("the watch to be live", lambda: watch.of(Health)[-1].live)


def test_a_silent_server_is_noticed_and_the_watch_resumes_from_its_token(client, server, space):
    space.start("untouched")
    space.start("ends")
    watch = Recorder(client.watch(namespaces=[space.name]))
    watch.until_task(Updated, "ends", lambda task: task.state == v1.TASK_STATE_RUNNING)
    watch.until(Synced)
    seen = len(watch.events)
    until_heartbeat()

    server.process.send_signal(signal.SIGSTOP)
    eventually("the silence to show", lambda: any("heartbeats stopped" in e.problem for e in watch.of(Health)))
    space.finish("ends")
    server.process.send_signal(signal.SIGCONT)
    watch.until(Synced, 2)
    watch.until(Ended)

    assert watch.endings() == [("ends", "Completed")]
    assert "untouched" not in [event.task.pod_name for event in watch.events[seen:] if isinstance(event, Updated)]


def begin_batch(client, space, names):
    """A watch that has yielded the first of these ended tasks, which came in one message."""
    for name in names:
        space.start(name)
        space.finish(name)
        client.wait_for(pod_name=name, namespace=space.name)
    watch = client.watch(namespaces=[space.name])
    with patch.object(Tracker, "received", autospec=True, side_effect=Tracker.received) as received:
        assert next(watch).task.pod_name == names[0]
    assert len(received.call_args.args[1].batch.tasks) == len(names)
    return watch


def test_the_rest_of_a_batch_is_not_lost_when_podherd_is_killed(client, server, space):
    watch = begin_batch(client, space, "abc")
    server.kill()
    space.delete("b")
    server.start()
    rest = Recorder(watch)
    rest.until(Health)
    rest.until(Synced)
    assert rest.endings() == [("b", "Completed"), ("c", "Completed")]


def test_closing_the_client_ends_a_watch_within_a_batch(client, space):
    watch = begin_batch(client, space, "abc")
    client.close()
    assert list(watch) == []


def test_closing_the_client_ends_a_watch_even_in_an_outage(client, server, space):
    watch = Recorder(client.watch(namespaces=[space.name]))
    watch.until(Synced)
    server.kill()
    watch.until(Health)
    client.close()
    eventually("the watch to end", lambda: not watch.thread.is_alive())
    assert watch.error is None


def connections_to(server):
    """The local ends of the established ones."""
    port = f":{int(server.address.rpartition(':')[2]):04X}"
    tables = [table for table in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if table.exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()]
    return {row[1] for row in rows if row[2].endswith(port) and row[3] == "01"}


def test_watches_on_one_connection_outlive_each_other_and_a_restart(server, space):
    async def until(kind, watch):
        while not isinstance(event := await anext(watch), kind):
            pass
        return event

    async def all_until(kind, watches):
        return await asyncio.gather(*(until(kind, watch) for watch in watches))

    async def scenario():
        async with podherd.aio.Client(server.address, one_connection=True) as client:
            closed, cancelled, *watches = [client.watch(namespaces=[space.name]) for _ in range(5)]
            await all_until(Synced, [closed, cancelled, *watches])
            await client.get_server_info()
            [connection] = connections_to(server)

            await closed.aclose()
            reader = asyncio.create_task(anext(cancelled))
            await asyncio.sleep(0)
            reader.cancel()
            await asyncio.wait([reader])
            assert reader.cancelled()
            space.start("task")
            assert [type(await anext(watch)) for watch in watches] == [Updated] * 3
            assert connections_to(server) == {connection}

            server.kill()
            space.finish("task")
            server.start()
            assert [event.task.pod_name for event in await all_until(Ended, watches)] == ["task"] * 3
            assert len(connections_to(server)) == 1

    asyncio.run(asyncio.wait_for(scenario(), PATIENCE))


def test_one_connection_is_replaced_after_silence_and_its_watches_end_with_the_client(server, space):
    client = BlockingAio(server.address, one_connection=True)
    watches = [Recorder(client.watch(namespaces=[space.name])) for _ in range(3)]
    for watch in watches:
        watch.until(Synced)
    [silent] = connections_to(server)
    until_heartbeat(len(watches))

    server.process.send_signal(signal.SIGSTOP)
    for watch in watches:
        watch.until(Health)
    server.process.send_signal(signal.SIGCONT)
    for watch in watches:
        watch.until(Synced, 2)
    assert connections_to(server) - {silent}

    client.close()
    for watch in watches:
        watch.thread.join(PATIENCE)
        assert (watch.thread.is_alive(), watch.error) == (False, None)

    def are_closed():
        # An old grpcio keeps a connection until its calls are freed.
        gc.collect()
        return not connections_to(server)

    eventually("the connections to close", are_closed)


def test_the_job_manager_example_mirrors_tasks_through_its_own_restart(server, space, tmp_path):
    @contextmanager
    def manager():
        example = Path(__file__).parent.parent / "examples/job_manager.py"
        with subprocess.Popen([sys.executable, example, tmp_path / "db", space.name, server.address]) as process:
            try:
                yield
            finally:
                process.kill()

    def table():
        with closing(sqlite3.connect(tmp_path / "db")) as db:
            exists = db.execute("SELECT 1 FROM sqlite_master").fetchone()
            return exists and dict(db.execute("SELECT key, state FROM tasks"))

    with manager():
        for name in "abc":
            space.start(name)
        space.finish("a")
        eventually("the first states", lambda: table() == {"a": "SUCCEEDED", "b": "RUNNING", "c": "RUNNING"})
    server.kill()
    space.finish("b", 1)
    space.delete("c")
    server.start()
    with manager():
        eventually("the endings", lambda: table() == {"a": "SUCCEEDED", "b": "FAILED", "c": "LOST"})
