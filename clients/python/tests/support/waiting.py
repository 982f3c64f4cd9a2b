import time

# Only a failing test waits this long.
PATIENCE = 90


def eventually(what, probe, patience=PATIENCE, pause=0.05):
    deadline = time.monotonic() + patience
    while not (result := probe()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return result
