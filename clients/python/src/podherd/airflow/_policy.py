"""A cluster policy that switches existing DAGs over."""

from functools import cache
from typing import Any


def task_policy(task: Any) -> None:
    """Gives each KubernetesPodOperator, and each subclass of it, podherd's verdicts."""
    # A mapped task holds its operator's class.
    attribute = "operator_class" if getattr(task, "operator_class", type(task)) is not type(task) else "__class__"
    stock = getattr(task, attribute)
    # By name, so that a DAG without pods does not pay for importing the provider.
    names = {base.__name__ for base in getattr(stock, "__mro__", ())}
    if "KubernetesPodOperator" in names and not names & {"KubernetesJobOperator", "PodherdPodMixin"}:
        object.__setattr__(task, attribute, _with_mixin(stock))


@cache
def _with_mixin(stock: Any) -> Any:
    """It keeps the name, so that Airflow shows and stores the task as before."""
    from podherd.airflow._operator import PodherdPodMixin

    # Nobody has checked that this DAG's other containers are only sidecars.
    members = {"__module__": stock.__module__, "ignores_other_containers": False}
    return type(stock)(stock.__name__, (PodherdPodMixin, stock), members)
