"""TLS, client certificates and real service-account tokens, against a podherd that checks its callers."""

import os
import subprocess
from contextlib import suppress

import pytest

import podherd
from support.clients import Recorder
from support.waiting import eventually

READ = ["get", "list", "watch"]


def certify(directory, name, subject, *extensions):
    """Writes NAME.crt and NAME.key. The CA signs itself."""
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
    command += ["-subj", f"/CN={subject}", "-keyout", f"{name}.key", "-out", f"{name}.crt"]
    if name != "ca":
        command += ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=critical,CA:FALSE"]
    subprocess.run([*command, *extensions], cwd=directory, check=True, capture_output=True)
    return {"cert_file": str(directory / f"{name}.crt"), "key_file": str(directory / f"{name}.key")}


@pytest.fixture
def ca_file(tmp_path):
    return certify(tmp_path, "ca", "test CA")["cert_file"]


@pytest.fixture
def server(serve, tmp_path, ca_file):
    tls = certify(tmp_path, "server", "podherd", "-addext", "subjectAltName=IP:127.0.0.1") | {"client_ca_file": ca_file}
    server = serve(tls=tls, auth={"enabled": True, "cache_for": "200ms"})
    return server.ready(ca_file=ca_file, **certify(tmp_path, "probe", "probe"))


def write_token(space, file, account, may_read):
    new = file.with_suffix(".new")
    new.write_text(space.token(account))
    if may_read:
        space.allow(f"system:serviceaccount:{space.name}:{account}", READ, ["pods"])
    new.replace(file)
    return file


def replace_while_read(pipe, new):
    try:
        descriptor = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    new.replace(pipe)
    os.close(descriptor)
    return True


def may_list(client, space):
    try:
        return list(client.list_tasks(namespaces=[space.name])) == []
    except podherd.PermissionDenied:
        return False


def test_refusals_are_raised_and_a_rotated_token_is_used(connect, server, space, ca_file, tmp_path):
    with pytest.raises(podherd.Unauthenticated):
        list(connect(server.address, ca_file=ca_file).watch(namespaces=[space.name]))
    token_file = write_token(space, tmp_path / "token", "nobody", may_read=False)
    client = connect(server.address, ca_file=ca_file, token_file=token_file)
    with pytest.raises(podherd.PermissionDenied):
        list(client.watch(namespaces=[space.name]))

    write_token(space, token_file, "first", may_read=True)
    eventually("the first token to be let in", lambda: may_list(client, space))
    watch = Recorder(client.watch(namespaces=[space.name]))
    watch.until(podherd.Synced)
    second = write_token(space, tmp_path / "second", "second", may_read=True)
    other = connect(server.address, ca_file=ca_file, token_file=second)
    eventually("the second token to be let in", lambda: may_list(other, space))
    # A pipe opens for writing only if it has a reader, so the watch is known to have read an empty token.
    token_file.unlink()
    os.mkfifo(token_file)
    space.api.delete_namespaced_service_account("first", space.name)
    eventually("the watch to read an empty token", lambda: replace_while_read(token_file, second))
    watch.until(podherd.Synced, 2)
    assert "UNAUTHENTICATED" in watch.of(podherd.Health)[0].problem


def test_a_renewed_client_certificate_is_used(connect, server, space, ca_file, tmp_path):
    space.allow("renewed", READ, ["pods"])
    client = connect(server.address, ca_file=ca_file, **certify(tmp_path, "client", "nobody"))
    assert not may_list(client, space)
    certify(tmp_path, "client", "renewed")
    eventually("the new certificate to be let in", lambda: may_list(client, space))


def test_jobs_and_logs_need_rights_of_their_own(connect, server, space, jobs, ca_file, tmp_path):
    client = connect(server.address, ca_file=ca_file, **certify(tmp_path, "client", "reader"))
    space.allow("reader", READ, ["pods"])
    eventually("the role to take effect", lambda: may_list(client, space))
    space.start("pod")
    jobs.create("job")
    with pytest.raises(podherd.PermissionDenied, match="pods/log"):
        list(client.get_task_logs(namespace=space.name, pod_name="pod"))
    with pytest.raises(podherd.PermissionDenied, match="jobs"):
        list(client.watch_jobs(namespaces=[space.name]))
    with pytest.raises(podherd.PermissionDenied, match="jobs"):
        client.wait_for_job("job", namespace=space.name)

    def may_get_job():
        with suppress(podherd.PermissionDenied):
            return client.get_job(namespace=space.name, name="job")

    space.allow("reader", READ, ["jobs"], group="batch")
    eventually("the second role to take effect", may_get_job)
    with pytest.raises(podherd.PermissionDenied):
        client.kill_job(namespace=space.name, name="job")


def test_a_server_that_another_ca_signed_is_not_trusted(connect, server, tmp_path):
    (tmp_path / "other").mkdir()
    other_ca = certify(tmp_path / "other", "ca", "another CA")["cert_file"]
    with pytest.raises(podherd.Unavailable, match=r"(?i)certificate|handshake"):
        connect(server.address, ca_file=other_ca).get_server_info()


@pytest.mark.parametrize("proof", ["token", "certificate"])
def test_airflow_takes_credentials_from_its_configuration(airflow, server, space, ca_file, tmp_path, proof):
    if proof == "token":
        credentials = {"token_file": write_token(space, tmp_path / "token", "scheduler", may_read=True)}
    else:
        credentials = certify(tmp_path, "client", "scheduler")
        space.allow("scheduler", READ, ["pods"])
    with podherd.Client(server.address, ca_file=ca_file, **credentials) as client:
        eventually("the role to take effect", lambda: may_list(client, space))
    airflow.configure("podherd", ca_file=ca_file, **credentials)
    airflow.start_scheduler().catch_up()
