"""Airflow's executor and operators, with podherd's verdicts. Needs `podherd[airflow]`.

The provider's own code does all the work, and podherd amends its result. So wherever podherd is down or unsure,
what is left is stock Airflow.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from podherd.airflow._cause import JobFailed, PodFailed
    from podherd.airflow._executor import PodherdKubernetesExecutor
    from podherd.airflow._job_operator import PodherdKubernetesJobOperator
    from podherd.airflow._operator import PodherdKubernetesPodOperator, PodherdPodMixin
    from podherd.airflow._policy import task_policy
    from podherd.airflow._trigger import PodherdPodTrigger

__all__ = [
    "JobFailed",
    "PodFailed",
    "PodherdKubernetesExecutor",
    "PodherdKubernetesJobOperator",
    "PodherdKubernetesPodOperator",
    "PodherdPodMixin",
    "PodherdPodTrigger",
    "task_policy",
]

_MODULES = {
    "JobFailed": "_cause",
    "PodFailed": "_cause",
    "PodherdKubernetesExecutor": "_executor",
    "PodherdKubernetesJobOperator": "_job_operator",
    "PodherdKubernetesPodOperator": "_operator",
    "PodherdPodMixin": "_operator",
    "PodherdPodTrigger": "_trigger",
    "task_policy": "_policy",
}


def __getattr__(name: str) -> Any:
    """Each part is imported on first use: a worker has no use for the executor, and a policy loads before Airflow."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
