"""watch.py ADDRESS CA_FILE TOKEN_FILE prints the endings in the namespace `tasks`."""

import sys

import podherd

address, ca_file, token_file = sys.argv[1:]
with podherd.Client(address, ca_file=ca_file, token_file=token_file) as client:
    for event in client.watch(namespaces=["tasks"]):
        match event:
            case podherd.Synced():
                print("synced", flush=True)
            case podherd.Ended(task):
                print(task.pod_name, podherd.v1.TaskState.Name(task.state), flush=True)
