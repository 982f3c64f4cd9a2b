"""Both clients read a real container's log, while its pod exists and afterwards."""

import pytest

from podherd import v1
from support.waiting import eventually

SCRIPT = r"echo one; sleep 3; printf 'two \377\n'; exit 2"


@pytest.mark.kubelet
def test_a_log_is_followed_live_and_kept_after_its_pod(serve, connect, space):
    client = connect(serve(logs={"keep_tail": True}).ready().address)
    name = {"namespace": space.name, "pod_name": "talker"}

    def read(**options):
        pieces = list(client.get_task_logs(**name, **options, timeout=90))
        return b"".join(piece.data for piece in pieces), {(piece.source, piece.container) for piece in pieces}

    space.run("talker", SCRIPT)
    eventually("the pod to start", lambda: client.get_task(**name).task.started)
    assert read(follow=True) == (b"one\ntwo \xff\n", {(v1.LOG_SOURCE_LIVE, "base")})
    assert read(container="base", tail_lines=1) == (b"two \xff\n", {(v1.LOG_SOURCE_LIVE, "base")})

    assert client.wait_for("talker", namespace=space.name, timeout=90).exit_code == 2
    space.delete("talker")
    eventually("the pod to go", lambda: client.get_task(**name).task.pod_deleted)
    assert read() == (b"one\ntwo \xff\n", {(v1.LOG_SOURCE_KEPT, "base")})
