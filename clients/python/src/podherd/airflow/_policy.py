"""A cluster policy that switches existing DAGs over."""

import copyreg
import logging
from functools import cache
from typing import Any

log = logging.getLogger("airflow.podherd")

_PROVIDER = "airflow.providers.cncf.kubernetes."


def task_policy(task: Any) -> None:
    """Gives each KubernetesPodOperator and KubernetesJobOperator, and their subclasses, podherd's verdicts."""
    # Airflow loads its policies before it can be imported.
    from airflow.configuration import conf

    from podherd.airflow._settings import Mode, applies_to, with_dag_defaults

    # What this raises shows as the DAG's import error.
    if not applies_to(task, conf):
        return
    if (executor_config := with_dag_defaults(task)) != task.executor_config:
        if hasattr(task, "partial_kwargs"):
            task.partial_kwargs["executor_config"] = executor_config
        else:
            task.executor_config = executor_config

    # A mapped task holds its operator's class.
    attribute = "operator_class" if getattr(task, "operator_class", type(task)) is not type(task) else "__class__"
    stock = getattr(task, attribute)
    # By name, so that a DAG without pods does not pay for importing the provider.
    names = {base.__name__ for base in getattr(stock, "__mro__", ())}
    if "KubernetesPodOperator" not in names or hasattr(stock, "podherd_leaves_alone"):
        return
    if (mode := Mode.read(conf, executor_config)) is not Mode.OFF:
        object.__setattr__(task, attribute, _switched(stock, mode is Mode.OBSERVE))


@cache
def _switched(stock: Any, is_observing: bool, /) -> Any:
    from podherd.airflow import _private
    from podherd.airflow._stock import contained

    reason = _reason_to_leave_alone(stock)
    if reason and not is_observing:
        log.info("podherd leaves %s alone: %s", stock.__name__, reason)
    elif _private.fits_operators():
        with contained(log, f"extend {stock.__name__}"):
            extended = _extended(stock, reason)
            # By its name, pickle would find the stock class. So it is told to make this one again.
            copyreg.pickle(type(extended), lambda _: (_switched, (stock, is_observing)))
            return extended
    return stock


def _reason_to_leave_alone(stock: Any) -> str:
    owner = next((base for base in stock.__mro__ if "pod_manager" in vars(base)), None)
    if owner and not owner.__module__.startswith(_PROVIDER):
        return f"{owner.__name__} follows its pods with a pod_manager of its own"
    return ""


def _extended(stock: Any, reason_to_leave_alone: str) -> Any:
    """podherd's class comes right before the provider's, so that the subclass's own code keeps the last word."""
    from podherd.airflow._job_operator import PodherdKubernetesJobOperator
    from podherd.airflow._operator import PodherdPodMixin

    is_job = any(base.__name__ == "KubernetesJobOperator" for base in stock.__mro__)
    ours = PodherdKubernetesJobOperator if is_job else PodherdPodMixin
    bases = (ours,) if issubclass(ours, stock) else (stock, ours)

    def on_kill(self: Any) -> None:
        """A subclass's own, such as Spark's, need not call the next."""
        self._podherd_is_killed = True
        stock.on_kill(self)

    members = {
        "__module__": stock.__module__,
        "on_kill": on_kill,
        "podherd_leaves_alone": reason_to_leave_alone,
        # Nobody has checked that this DAG's other containers are only sidecars.
        "ignores_other_containers": False,
    }
    # Only a metaclass can change how a class is pickled, and a mapped task holds just the class.
    metaclass = type("SwitchedOperatorMeta", (type(stock),), {})
    # It keeps the name, so that Airflow shows and stores the task as before.
    return metaclass(stock.__name__, bases, members)
