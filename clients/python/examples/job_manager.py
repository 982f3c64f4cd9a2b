"""A job manager's view of its pods: mirrors task states into a SQLite table.

    python job_manager.py jobs.db NAMESPACE [ADDRESS]

Stop it and start it as you like, and podherd too: each task gets one ending in the table.
"""

import sqlite3
import sys

import podherd
from podherd.v1 import TaskState

SCHEMA = """CREATE TABLE IF NOT EXISTS tasks (
    uid TEXT PRIMARY KEY, namespace TEXT, pod_name TEXT, key TEXT, state TEXT, reason TEXT, ended INTEGER)"""

# A new process is told again of the endings that podherd remembers, so a row that has ended stays as it is.
UPSERT = """INSERT INTO tasks VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (uid) DO UPDATE
    SET state = excluded.state, reason = excluded.reason, ended = excluded.ended WHERE NOT ended"""


def mirror(database: str, namespace: str, address: str = "127.0.0.1:50051") -> None:
    db = sqlite3.connect(database, isolation_level=None)
    db.execute(SCHEMA)
    rows = db.execute("SELECT uid, namespace, pod_name, key FROM tasks WHERE NOT ended")
    unfinished = [podherd.Task(uid=uid, namespace=space, pod_name=pod, key=key) for uid, space, pod, key in rows]

    with podherd.Client(address) as client:
        for event in client.watch(namespaces=[namespace], unfinished=unfinished):
            if isinstance(event, podherd.Updated | podherd.Ended):
                task = event.task
                state = TaskState.Name(task.state).removeprefix("TASK_STATE_")
                row = (task.uid, task.namespace, task.pod_name, task.key, state, task.reason, podherd.has_ended(task))
                if db.execute(UPSERT, row).rowcount:
                    print(task.key, state, task.reason, flush=True)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    mirror(*sys.argv[1:])
