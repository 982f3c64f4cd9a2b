"""An Airflow DAG of stock operators, which knows nothing of podherd but for one task's settings."""

from contextlib import suppress
from datetime import timedelta

from airflow.providers.cncf.kubernetes.callbacks import KubernetesPodOperatorCallback
from airflow.providers.cncf.kubernetes.operators.job import KubernetesJobOperator
from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowException
from common import CALLBACKS, FILES, INTERRUPTED, SHARED, note
from kubernetes.client import (
    V1Container,
    V1EnvVar,
    V1Job,
    V1JobSpec,
    V1ObjectMeta,
    V1Pod,
    V1PodSpec,
    V1PodTemplateSpec,
    V1VolumeMount,
)

XCOM = "echo 42 >/airflow/xcom/return.json"
FOR_EVER = "trap 'exit 143' TERM; sleep 900 & wait"
FLUSHES = "trap 'exit 0' TERM; until [ -e $FILES.done ]; do sleep 1; done; sleep 12 & wait; touch $FILES.flushed"


class Tolerant(KubernetesPodOperator):
    def execute_sync(self, context):
        with suppress(AirflowException):
            super().execute_sync(context)

    def trigger_reentry(self, context, event):
        with suppress(AirflowException):
            super().trigger_reentry(context, event)


class Pairs(KubernetesPodOperatorCallback):
    @staticmethod
    def on_pod_creation(*, context, **_):
        note(context, "creation")

    @staticmethod
    def on_pod_cleanup(*, context, **_):
        note(context, "cleanup")


class WithSidecar(KubernetesPodOperator):
    """A pod template's other containers get no templates, so this one adds its own."""

    def __init__(self, *, sidecar, **others):
        super().__init__(**others)
        self.sidecar = sidecar

    def execute(self, context):
        name, script = self.sidecar
        files = V1EnvVar(name="FILES", value=f"{SHARED}/{context['run_id']}.{self.task_id}")
        mount = V1VolumeMount(name="v0", mount_path=str(SHARED))
        image = (SHARED / "image").read_text()
        other = V1Container(name=name, image=image, command=["sh", "-c", script], env=[files], volume_mounts=[mount])
        self.full_pod_spec = V1Pod(spec=V1PodSpec(containers=[V1Container(name="base"), other]))
        return super().execute(context)


def pod(name, script, kind=KubernetesPodOperator, code=0, **others):
    options = {"startup_timeout_seconds": 900, "startup_check_interval_seconds": 2} | others
    return (WithSidecar if "sidecar" in others else kind)(
        task_id=name,
        executor="LocalExecutor",
        pod_template_file=str(SHARED / "plain.yaml"),
        cmds=["sh", "-c", script],
        env_vars={"FILES": FILES, "CODE": str(code)},
        **options,
    )


with DAG("pods", default_args=CALLBACKS, max_active_tasks=100):
    unknown = ("uploader", FOR_EVER)
    job = {"kind": KubernetesJobOperator, "wait_until_job_complete": True, "job_poll_interval": 2, "backoff_limit": 0}
    # The controller then always waits for an evicted pod's exit, and counts an exit 0 as a success.
    spec = V1JobSpec(template=V1PodTemplateSpec(), pod_replacement_policy="Failed")
    job |= {"discover_pods_retry_number": 30, "full_job_spec": V1Job(metadata=V1ObjectMeta(), spec=spec)}
    no_retry = {"executor_config": {"podherd": {"infrastructure_retries": 0}}}
    for form, deferrable in (("plain", False), ("deferred", True)):
        both = {"deferrable": deferrable}
        pod(f"{form}_bug", "exit 3", **both)
        pod(f"{form}_catches", "exit 3", Tolerant, **both)
        pod(f"{form}_flushes", "touch $FILES.done", sidecar=("otc-container", FLUSHES), **both)
        pod(f"{form}_xcom", XCOM, sidecar=unknown, do_xcom_push=True, on_finish_action="delete_active_pod", **both)
        pod(f"{form}_evicted", INTERRUPTED, callbacks=Pairs, code=143, **both)
        pod(f"{form}_job_evicted", INTERRUPTED, get_logs=False, **job, **both)
        pod(f"{form}_unschedulable", "true", node_selector={"no": "node"}, startup_timeout_seconds=3, **both)
    pod("plain_job", "true", **job)
    pod("plain_collected", "sleep 2")
    pod("plain_in_time", "true", execution_timeout=timedelta(seconds=55))
    pod("plain_proxy", "true", sidecar=("sidecar-aws-sigv4-proxy", FOR_EVER), execution_timeout=timedelta(seconds=55))
    # Without the finalizer, the stock outcome is a race between the provider's last read and the pod's removal.
    for name in ("plain_cleared", "plain_marked"):
        kept = V1Pod(metadata=V1ObjectMeta(finalizers=["example.com/hold"]))
        pod(name, INTERRUPTED, code=143, full_pod_spec=kept, durable=False)
    pod("plain_no_retry_evicted", INTERRUPTED, code=143, **no_retry)
    pod("plain_job_no_retry_evicted", INTERRUPTED, get_logs=False, **job, **no_retry)
    for seconds in range(4):
        pod(f"deferred_quick_{seconds}", f"sleep {seconds}", deferrable=True)
