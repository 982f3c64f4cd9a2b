"""What the differential test's DAGs share. Each file that they leave is named after its run and task."""

import os
from pathlib import Path

SHARED = Path(os.environ["AIRFLOW_HOME"]) / "shared"
FILES = f"{SHARED}/{{{{ run_id }}}}.{{{{ task.task_id }}}}"
# The first time, it waits for the test to act, and exits on SIGTERM. The next time it finishes.
INTERRUPTED = """
[ -e $FILES.acted ] && exit 0
trap 'exit $CODE' TERM
touch $FILES.ready
sleep 900 & wait
"""


def note(context, event):
    with (SHARED / f"{context['run_id']}.{context['ti'].task_id}.callbacks").open("a") as file:
        print(event, file=file)


def note_failure(context):
    note(context, "failure")
    (SHARED / f"{context['run_id']}.{context['ti'].task_id}.cause").write_text(str(context.get("exception")))


CALLBACKS = {
    "on_success_callback": lambda context: note(context, "success"),
    "on_retry_callback": lambda context: note(context, "retry"),
    "on_failure_callback": note_failure,
}


def deadline_missed(context, **_):
    (SHARED / "deadline.missed").touch()
