import os
import tempfile

import pytest

import podherd
from support.clients import BlockingAio
from support.cluster import Namespace
from support.jobs import Jobs
from support.server import Server

# Airflow reads these as it is imported. It must find no one's real configuration or database.
_airflow_home = tempfile.TemporaryDirectory(prefix="podherd-airflow-")
for name in [name for name in os.environ if name.startswith("AIRFLOW")]:
    del os.environ[name]
os.environ["AIRFLOW_HOME"] = _airflow_home.name
os.environ["AIRFLOW__CORE__LOAD_EXAMPLES"] = "False"
os.environ["AIRFLOW__CORE__EXECUTOR"] = "podherd.airflow.PodherdKubernetesExecutor"
# Airflow 2 refuses SQLite to any executor but its sequential one.
os.environ["_AIRFLOW__SKIP_DATABASE_EXECUTOR_COMPATIBILITY_CHECK"] = "1"


@pytest.fixture(scope="session")
def kubeconfig():
    if not {"PODHERD_TEST_KUBECONFIG", "PODHERD_BIN"} <= os.environ.keys():
        pytest.fail("this test needs PODHERD_BIN and `scripts/cluster run`; try `scripts/test python`")
    return os.environ["PODHERD_TEST_KUBECONFIG"]


@pytest.fixture
def space(kubeconfig):
    return Namespace(kubeconfig)


@pytest.fixture
def jobs(space):
    return Jobs(space)


@pytest.fixture
def serve(kubeconfig, tmp_path_factory):
    servers = []

    def start(**config):
        servers.append(Server(tmp_path_factory.mktemp("podherd"), kubeconfig, config))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()
        print(server.log())


@pytest.fixture
def server(serve):
    return serve().ready()


@pytest.fixture(params=[podherd.Client, BlockingAio], ids=["sync", "aio"])
def connect(request):
    clients = []

    def connect(address, **options):
        clients.append(request.param(address, **options))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


@pytest.fixture
def client(connect, server):
    return connect(server.address)


@pytest.fixture
def airflow(space, server, tmp_path, monkeypatch):
    from support.airflow import Deployment

    deployment = Deployment(space, tmp_path, monkeypatch)
    deployment.configure("podherd", address=server.address)
    yield deployment
    for scheduler in deployment.schedulers:
        scheduler.executor.end()
