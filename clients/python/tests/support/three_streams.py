"""Run by an installed podherd package: drives the three streaming RPCs, and prints what they said."""

import sys

import podherd
from podherd import v1

address, namespace, node = sys.argv[1:]
assert podherd.__file__.startswith(sys.prefix), podherd.__file__

with podherd.Client(address) as client:
    ended = next(event.task for event in client.watch(namespaces=[namespace]) if isinstance(event, podherd.Ended))
    print(ended.reason, flush=True)
    for step in client.shutdown_sidecar(namespace, ended.pod_name, uid=ended.uid):
        print(v1.SidecarStep.Name(step.step), flush=True)
    for step in client.drain_node(node):
        print(v1.DrainStep.Name(step.step), flush=True)
    try:
        client.get_task(uid="absent")
    except podherd.NotFound as error:
        print(error.reason)
