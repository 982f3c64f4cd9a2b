"""All of Airflow 3 as processes, on SQLite. Its workers run on the real kubelet, from the host's Python."""

import configparser
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import urllib.parse
import urllib.request
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path

import yaml

from support.waiting import eventually

TESTS = Path(__file__).parent.parent
DEMO_POD = TESTS.parents[2] / "scripts/lib/demo/task.yaml"
SLOTS = 3
# Several Airflow processes start at once, on few cores.
PATIENCE = 900
POLICY = """
import os

if "WITHOUT_POLICY" not in os.environ:
    from podherd.airflow import task_policy
"""


def renamed_provider(directory):
    """Copies the provider with a private name changed. Returns the Python that has a program import that copy."""
    installed = Path(find_spec("airflow.providers.cncf.kubernetes").origin).parent
    copy = shutil.copytree(installed, directory / "renamed/kubernetes")
    executor = copy / "executors/kubernetes_executor.py"
    executor.write_text(executor.read_text().replace("_change_state(", "_apply_result("))
    return f"import airflow.providers.cncf.kubernetes as provider; provider.__path__ = [{str(copy)!r}]"


class Stack:
    def __init__(self, space, server, home, dags=(TESTS / "stack/dags.py",), slots=SLOTS):
        self.space, self.home, self.shared = space, home, home / "shared"
        self._processes = {}
        self._image = os.environ["PODHERD_TEST_IMAGE"]
        self._url = f"http://{self._address_for_pods()}:8080"
        self._env = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
        extra = {"namespace": space.name, "xcom_sidecar_container_image": self._image}
        connection = json.dumps({"conn_type": "kubernetes", "extra": extra})
        self._env |= {"AIRFLOW_HOME": str(home), "AIRFLOW_CONN_KUBERNETES_DEFAULT": connection}

        for folder in ("shared", "dags", "config"):
            (home / folder).mkdir()
        for file in dags:
            shutil.copy(file, home / "dags")
        (home / "config/airflow_local_settings.py").write_text(POLICY)
        (self.shared / "image").write_text(self._image)
        self._write_templates()
        self._write_configuration(server, slots)

    def start(self, with_scheduler=True):
        subprocess.run([sys.executable, "-m", "airflow", "db", "migrate"], env=self._env, check=True)
        self.query("pragma journal_mode=wal")
        for command in (["api-server"], ["dag-processor"], ["triggerer", "--skip-serve-logs"]):
            self._launch(command)
        if with_scheduler:
            self.start_scheduler()
        self._token = self.until("the API server", self._try_to_log_in)
        self.until("the DAGs", lambda: self.query("select 1 from serialized_dag"))

    def start_scheduler(self, env=None, prelude=""):
        self._launch(["scheduler", "--skip-serve-logs"], env, prelude)

    def stop_scheduler(self):
        """It waits for its LocalExecutor's tasks, and so for their callbacks."""
        scheduler = self._processes.pop("scheduler")
        scheduler.terminate()
        scheduler.wait(PATIENCE)

    def stop(self):
        for process in self._processes.values():
            process.terminate()
        for process in self._processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()

    def until(self, what, probe):
        def check():
            assert all(process.poll() is None for process in self._processes.values()), f"see the logs in {self.home}"
            assert not (errors := self.query("select stacktrace from import_error")), errors
            return probe()

        return eventually(what, check, patience=PATIENCE, pause=0.5)

    def query(self, sql, *values):
        with closing(sqlite3.connect(self.home / "airflow.db", timeout=30)) as database:
            return database.execute(sql, values).fetchall()

    def run(self, dag, meanwhile=lambda: None):
        """Returns each task's state and try number."""

        def has_ended():
            meanwhile()
            return self.query("select 1 from dag_run where dag_id = ? and state in ('success', 'failed')", dag)

        self.api(f"dags/{dag}/dagRuns", {"dag_run_id": "run", "logical_date": None})
        self.until(f"the run of {dag}", has_ended)
        rows = self.query(
            "select task_id, state, try_number from task_instance where dag_id = ? order by try_number", dag
        )
        return {task: (state, number) for task, state, number in rows}

    def log(self, dag, task, try_number=1, run="run"):
        return json.dumps(self.api(f"dags/{dag}/dagRuns/{run}/taskInstances/{task}/logs/{try_number}")["content"])

    def has_contained_errors(self):
        """Errors of podherd's own, which change no outcome and so would pass unseen."""
        logs = (file for file in self.home.rglob("*.log") if file.is_file())
        return any("and leaves that to Airflow" in file.read_text() for file in logs)

    def callbacks(self, task):
        file = self.shared / f"{task}.callbacks"
        return file.read_text().splitlines() if file.exists() else []

    def api(self, path, body=None, method=None):
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        request = urllib.request.Request(
            f"{self._url}/api/v2/{path}", body and json.dumps(body).encode(), headers, method=method
        )
        return json.load(_direct.open(request, timeout=120))

    def _launch(self, command, env=None, prelude=""):
        start = ["-c", f"{prelude}\nfrom airflow.__main__ import main\nmain()"] if prelude else ["-m", "airflow"]
        with (self.home / f"{command[0]}.log").open("a") as log:
            options = {"env": self._env | (env or {}), "stdout": log, "stderr": log}
            self._processes[command[0]] = subprocess.Popen([sys.executable, *start, *command], **options)

    def _try_to_log_in(self):
        with suppress(OSError):
            return json.load(_direct.open(f"{self._url}/auth/token", timeout=30))["access_token"]

    def _address_for_pods(self):
        """The node's end of the pods' bridge, which appears with the first pod."""
        self.space.run("first", "sleep 600")
        address = eventually("a pod's address", lambda: self.space.pod("first")["status"].get("podIP"))
        return address.rpartition(".")[0] + ".1"

    def _write_templates(self):
        def write(name, containers, folders, grace):
            mounts = [{"name": f"v{number}", "mountPath": path} for number, path in enumerate(folders)]
            containers[0] |= {"name": "base", "image": self._image, "volumeMounts": mounts}
            volumes = [{"name": each["name"], "hostPath": {"path": each["mountPath"]}} for each in mounts]
            for mount in mounts[1:]:
                mount["readOnly"] = True
            spec = {"restartPolicy": "Never", "terminationGracePeriodSeconds": grace}
            spec |= {"automountServiceAccountToken": False, "containers": containers, "volumes": volumes}
            pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
            (self.shared / f"{name}.yaml").write_text(yaml.safe_dump(pod))

        proxy = yaml.safe_load(DEMO_POD.read_text().replace("IMAGE", self._image))["spec"]["containers"][1]
        # It lingers, so that the pod is still there when its main container has exited 0.
        proxy["command"][-1] = proxy["command"][-1].replace("exit 143", "sleep 5; exit 0")
        write("plain", [{}], [str(self.shared)], grace=30)
        write("sidecar", [{}, proxy], [str(self.shared)], grace=30)

        env = {"PATH": f"{sys.prefix}/bin:/usr/bin:/bin", "AIRFLOW_HOME": str(self.home), "HOME": "/tmp"}
        env |= {"USER": "root", "LD_LIBRARY_PATH": ""}
        python = {"/usr", "/lib", "/lib64", "/etc/ssl", sys.prefix, sys.base_prefix, str(TESTS.parent / "src")}
        folders = [str(self.home), *filter(os.path.exists, sorted(python))]
        write("worker", [{"env": [{"name": name, "value": value} for name, value in env.items()]}], folders, grace=20)

    def _write_configuration(self, server, slots):
        repository, _, tag = self._image.rpartition(":")
        configuration = configparser.ConfigParser()
        configuration["core"] = {
            "executor": "KubernetesExecutor:podherd.airflow.PodherdKubernetesExecutor,LocalExecutor",
            "load_examples": False,
            "dags_are_paused_at_creation": False,
            "parallelism": slots,
            "test_connection": "Enabled",
            "dagbag_import_timeout": PATIENCE,
            "execution_api_server_url": f"{self._url}/execution/",
            "simple_auth_manager_all_admins": True,
        }
        host = urllib.parse.urlsplit(self._url).hostname
        configuration["api"] = {"host": host, "base_url": self._url, "workers": 1, "secret_key": "throwaway"}
        configuration["api_auth"] = {"jwt_secret": "throwaway" * 8}
        configuration["workers"] = {"execution_api_timeout": 60}
        configuration["connection_test"] = {"timeout": PATIENCE}
        configuration["cosmos"] = {"enable_telemetry": False}
        configuration["dag_processor"] = {"min_file_process_interval": 3600, "dag_file_processor_timeout": PATIENCE}
        configuration["kubernetes_executor"] = {
            "in_cluster": False,
            "config_file": self.space.kubeconfig,
            "namespace": self.space.name,
            "pod_template_file": self.shared / "worker.yaml",
            "worker_container_repository": repository,
            "worker_container_tag": tag,
        }
        configuration["podherd"] = {"address": server.address, "infrastructure_retries": 1}
        with (self.home / "airflow.cfg").open("w") as file:
            configuration.write(file)


_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
