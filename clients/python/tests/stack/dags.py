"""The DAGs that real Airflow runs. Their pods are stock operators, which the cluster policy switches over."""

import os
from pathlib import Path

from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG, task
from kubernetes.client import V1Container

SHARED = Path(os.environ["AIRFLOW_HOME"]) / "shared"
# It waits to be evicted and then exits 0, until the test leaves a file that lets it finish.
WORK = f"""
echo working on it
[ -e {SHARED}/$TASK.finish ] && exit 0
trap 'echo stopped early; exit $CODE' TERM
touch {SHARED}/$TASK.ready
sleep 600 & wait
"""


def note_failure(context):
    with (SHARED / f"{context['ti'].task_id}.callbacks").open("a") as file:
        print(repr(context.get("exception")), file=file)


def pod(name, script=WORK, template="plain", **others):
    return KubernetesPodOperator(
        task_id=name,
        executor="LocalExecutor",
        pod_template_file=str(SHARED / f"{template}.yaml"),
        cmds=["sh", "-c", script],
        env_vars={"TASK": name, "CODE": "0"},
        startup_timeout_seconds=600,
        **others,
    )


def worker(name, script=WORK):
    env = {"TASK": name, "CODE": "1"}
    return BashOperator(task_id=name, executor="KubernetesExecutor", bash_command=script, env=env, append_env=True)


with DAG("operators", default_args={"on_failure_callback": note_failure}):
    for mode, deferrable in (("plain", False), ("deferred", True)):
        for template in ("plain", "sidecar"):
            for evictions in ("once", "twice"):
                pod(f"{mode}_{template}_{evictions}", template=template, deferrable=deferrable)
        pod(f"{mode}_bug", "echo no such table; exit 3", deferrable=deferrable)
        xcom = {"do_xcom_push": True, "on_finish_action": "keep_pod"}
        pod(f"{mode}_xcom", "echo 42 >/airflow/xcom/return.json", "sidecar", deferrable=deferrable, **xcom)
    setup = V1Container(
        name="setup", image=(SHARED / "image").read_text(), command=["sh", "-c", "seq 1001 1040; exit 4"]
    )
    pod("init_bug", init_containers=[setup], init_container_logs=["setup"])

with DAG("workers", default_args={"on_failure_callback": note_failure}):

    @task
    def ignores_sigterm_once():
        import time

        if not (SHARED / "ignores_sigterm_once.finish").exists():
            (SHARED / "ignores_sigterm_once.ready").touch()
            time.sleep(600)

    ignores_sigterm_once()
    worker("bash_once") >> pod("downstream", "true")
    worker("bash_deleted")
    worker("bash_bug", "exit 3")

with DAG("outage"):
    for number in range(4):
        worker(f"worker_{number}", "true")
    pod("plain", "true")
    pod("deferred", "true", deferrable=True)
