"""Airflow's KubernetesExecutor with podherd in place of its pod watcher. Needs `podherd[airflow]`."""

from podherd.airflow._executor import PodherdKubernetesExecutor

__all__ = ["PodherdKubernetesExecutor"]
