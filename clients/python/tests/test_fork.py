"""A process that forks while it uses a real podherd.

Each scenario runs this file in a new interpreter, where gRPC has not been used and a crash is only a failed test.
"""

import asyncio
import faulthandler
import os
import signal
import subprocess
import sys
import threading
from contextlib import aclosing, suppress

import grpc
import pytest

import podherd
from podherd import Health, Synced, v1
from podherd.v1.service_pb2_grpc import PodLifecycleServiceStub
from support.clients import Recorder, until_heartbeat
from support.waiting import PATIENCE, eventually, until_sent_to


def run(scenario, *args):
    command = [sys.executable, __file__, scenario.__name__, *map(str, args)]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            assert process.wait(PATIENCE) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def in_child(action, *args):
    """The child exits normally, so its finalizers run."""
    if not (pid := os.fork()):
        action(*args)
        sys.exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0, action.__name__


def use_plain_channel(address):
    with grpc.insecure_channel(address) as channel:
        PodLifecycleServiceStub(channel).GetServerInfo(v1.GetServerInfoRequest())


def use(client):
    with client:
        client.get_server_info()
        assert Synced() in client.watch(namespaces=["empty"])


def use_asyncio(address):
    async def once():
        async with podherd.aio.Client(address) as client, aclosing(client.watch(namespaces=["empty"])) as watch:
            await client.get_server_info()
            assert await anext(watch) == Synced()

    for _ in range(3):
        asyncio.run(once())


def use_and_fork(address):
    use_asyncio(address)
    in_child(use_asyncio, address)
    in_child(use, podherd.Client(address))


def fork_every_kind(address):
    # A child reuses the stacks of the threads that it lost, and gRPC may still point into them.
    for _ in range(6):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    in_child(use_plain_channel, address)
    in_child(use, podherd.Client(address))
    in_child(use_and_fork, address)


def first_use(address):
    modules = set(sys.modules)
    use(podherd.Client(address))
    use_asyncio(address)
    with pytest.raises(podherd.Unavailable):
        podherd.Client(address, tls=True).get_server_info()
    assert set(sys.modules) - modules == set()


def test_nothing_is_imported_on_first_use_where_a_fork_could_catch_the_import_half_done(server):
    run(first_use, server.address)


def busy_parent(address, namespace):
    client, errors = podherd.Client(address), []

    def call():
        try:
            while True:
                client.get_server_info()
        except Exception as error:
            errors.append(error)

    watch = Recorder(client.watch(namespaces=[namespace]))
    in_child(use_plain_channel, address)
    watch.until(Synced)
    threading.Thread(target=call, daemon=True).start()
    fork_every_kind(address)
    in_child(use, client)
    in_child(client.close)

    seen = len(watch.events)
    client.kill_task(namespace=namespace, pod_name="task")
    eventually("the kill to show", lambda: len(watch.events) > seen)
    assert (errors, watch.of(Health), watch.of(Synced)) == ([], [], [Synced()])


def test_children_use_grpc_and_the_parents_watch_and_calls_go_on(server, space):
    space.start("task")
    run(busy_parent, server.address, space.name)


def parent_in_an_outage(address, dead_address):
    watch = Recorder(podherd.Client(dead_address).watch())
    watch.until(Health)
    fork_every_kind(address)
    assert watch.thread.is_alive()


def test_children_use_grpc_while_the_parents_watch_reconnects(server, serve):
    dead = serve()
    dead.kill()
    run(parent_in_an_outage, server.address, dead.address)


def parent_of_a_silent_server(address, pid):
    watch = Recorder(podherd.Client(address).watch(namespaces=["empty"]))
    watch.until(Synced)
    until_heartbeat()
    os.kill(int(pid), signal.SIGSTOP)
    eventually("the silence to show", lambda: in_child(os._exit, 0) or watch.of(Health))
    os.kill(int(pid), signal.SIGCONT)
    in_child(use, podherd.Client(address))
    watch.until(Synced, 2)


def test_frequent_forks_do_not_hide_a_silent_server(server):
    run(parent_of_a_silent_server, server.address, server.process.pid)


def forking_reader(address, namespace):
    def read_in_vain():
        with pytest.raises(RuntimeError, match="start a new one"):
            next(watch)
        watch.close()

    watch, names = podherd.Client(address).watch(namespaces=[namespace]), []
    for event in watch:
        in_child(read_in_vain)
        if event == Synced():
            break
        names.append(event.task.pod_name)
    assert set(names) == {"a", "b"}
    in_child(use, podherd.Client(address))


def test_a_reader_can_fork_for_each_event_and_its_watch_stays_its_own(server, space):
    space.start("a")
    space.start("b")
    with podherd.Client(server.address) as client:
        eventually("the pods", lambda: len(list(client.list_tasks(namespaces=[space.name]))) == 2)
    run(forking_reader, server.address, space.name)


def parent_that_stops_a_sidecar(address, pid):
    client = podherd.Client(address)
    client.get_server_info()
    os.kill(int(pid), signal.SIGSTOP)
    with until_sent_to(address):
        steps = Recorder(client.shutdown_sidecar("empty", "absent"))

    def wake_and_use():
        os.kill(int(pid), signal.SIGCONT)
        use(client)

    in_child(wake_and_use)
    steps.thread.join()
    assert isinstance(steps.error, podherd.NotFound)


def test_a_sidecar_shutdown_in_flight_gets_its_answer(server):
    run(parent_that_stops_a_sidecar, server.address, server.process.pid)


def asyncio_parent(address):
    def use_asyncio_in_vain():
        with pytest.raises(RuntimeError, match="spawn the process"):
            use_asyncio(address)
        os._exit(0)

    async def connect():
        await client.get_server_info()

    client = podherd.aio.Client(address)
    asyncio.run(connect())
    in_child(use_asyncio_in_vain)


def test_the_child_of_an_open_asyncio_client_raises_instead_of_hanging(server):
    run(asyncio_parent, server.address)


if __name__ == "__main__":
    faulthandler.enable()
    globals()[sys.argv[1]](*sys.argv[2:])
