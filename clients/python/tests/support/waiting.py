import time
from contextlib import contextmanager
from pathlib import Path

# Only a failing test waits this long.
PATIENCE = 90


def eventually(what, probe, patience=PATIENCE, pause=0.05):
    deadline = time.monotonic() + patience
    while not (result := probe()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return result


def until_next_second():
    """Kubernetes' times have whole seconds, so this makes the next one later than all so far."""
    second = int(time.time())
    eventually("the next second", lambda: int(time.time()) > second)


@contextmanager
def until_sent_to(address):
    """After the block, waits until more bytes than before lie unread at a server that is stopped with SIGSTOP."""
    port = f":{int(address.rpartition(':')[2]):04X}"

    def unread_bytes():
        sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
        return sum(int(row[4].partition(":")[2], 16) for row in sockets if row[1].endswith(port))

    before = unread_bytes()
    yield
    eventually("the call to be sent", lambda: unread_bytes() > before)
