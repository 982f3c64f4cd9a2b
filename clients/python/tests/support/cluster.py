"""The throwaway cluster of `scripts/cluster run`. Without a node, the tests play the kubelet by writing statuses."""

import json
import os
import uuid
from datetime import datetime, timezone

from kubernetes import client, config
from kubernetes.client.rest import ApiException

IMAGE = "podherd.test/busybox:1"


def now():
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def running():
    return {"running": {"startedAt": now()}}


def exited(code):
    reason = "Error" if code else "Completed"
    return {"terminated": {"exitCode": code, "reason": reason, "startedAt": now(), "finishedAt": now()}}


def waiting(reason, message=""):
    return {"waiting": {"reason": reason, "message": message}}


def container(name):
    return {"name": name, "image": IMAGE}


def statuses(states):
    blank = {"ready": False, "restartCount": 0, "image": IMAGE, "imageID": ""}
    return [{"name": name, "state": state, **blank} for name, state in states.items()]


def as_json(call, *args, **options):
    return json.loads(call(*args, _preload_content=False, **options).data)


class Namespace:
    """A new namespace, and a node of the same name that has no kubelet."""

    def __init__(self, kubeconfig):
        self.kubeconfig = kubeconfig
        self.name = self.node = f"python-{uuid.uuid4().hex[:8]}"
        self.api = client.CoreV1Api(config.new_client_from_config(kubeconfig))
        as_json(self.api.create_namespace, {"metadata": {"name": self.name}})
        as_json(self.api.create_node, {"metadata": {"name": self.node}})

    def report_node_ready(self):
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": now(), "lastTransitionTime": now()}
        as_json(self.api.patch_node_status, self.node, {"status": {"conditions": [ready]}})

    def start(self, name, *sidecars, labels=None, annotations=None, main="base"):
        """Creates a pod, reports it running, and returns its UID."""
        spec = {"restartPolicy": "Never", "nodeName": self.node, "containers": list(map(container, (main, *sidecars)))}
        metadata = {"name": name, "labels": labels or {}, "annotations": annotations or {}}
        pod = as_json(self.api.create_namespaced_pod, self.name, {"metadata": metadata, "spec": spec})
        self.report(name, "Running", {each: running() for each in (main, *sidecars)})
        return pod["metadata"]["uid"]

    def run(self, name, script):
        """Creates a pod on the real node."""
        base = {"name": "base", "image": os.environ["PODHERD_TEST_IMAGE"], "command": ["sh", "-c", script]}
        spec = {"restartPolicy": "Never", "nodeName": os.environ["PODHERD_TEST_NODE"], "containers": [base]}
        as_json(self.api.create_namespaced_pod, self.name, {"metadata": {"name": name}, "spec": spec})

    def report(self, name, phase, states, **more):
        status = {"phase": phase, "startTime": now(), "containerStatuses": statuses(states), **more}
        patch = [{"op": "add", "path": f"/status/{key}", "value": value} for key, value in status.items()]
        as_json(
            self.api.patch_namespaced_pod_status, name, self.name, patch, _content_type="application/json-patch+json"
        )

    def finish(self, name, code=0, main="base"):
        self.report(name, "Failed" if code else "Succeeded", {main: exited(code)})

    def preempt(self, name, code=0, main="base"):
        """In the order of tests/traces/preempted-exits-0.jsonl, up to the kubelet's last delete."""
        cause = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}
        self.report(name, "Running", {main: running()}, conditions=[cause | {"lastTransitionTime": now()}])
        self.delete(name, grace=30)
        self.finish(name, code, main)

    def label(self, name, labels):
        as_json(self.api.patch_namespaced_pod, name, self.name, {"metadata": {"labels": labels}})

    def delete(self, name, grace=0):
        as_json(self.api.delete_namespaced_pod, name, self.name, grace_period_seconds=grace)

    def pods(self, selector=""):
        return as_json(self.api.list_namespaced_pod, self.name, label_selector=selector)["items"]

    def pod(self, name):
        try:
            return as_json(self.api.read_namespaced_pod, name, self.name)
        except ApiException as error:
            if error.status != 404:
                raise
            return None

    def is_deleted(self, name):
        """Or would be, if there were a kubelet."""
        pod = self.pod(name)
        return pod is None or "deletionTimestamp" in pod["metadata"]

    def allow(self, user, verbs, resources, group=""):
        rbac = client.RbacAuthorizationV1Api(self.api.api_client)
        metadata = {"name": uuid.uuid4().hex}
        rule = {"apiGroups": [group], "verbs": verbs, "resources": resources}
        as_json(rbac.create_namespaced_role, self.name, {"metadata": metadata, "rules": [rule]})
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", **metadata}
        binding = {"metadata": metadata, "roleRef": role, "subjects": [{"kind": "User", "name": user}]}
        as_json(rbac.create_namespaced_role_binding, self.name, binding)

    def token(self, account):
        """A real token, of a service account that this creates."""
        as_json(self.api.create_namespaced_service_account, self.name, {"metadata": {"name": account}})
        request = {"spec": {"audiences": []}}
        return as_json(self.api.create_namespaced_service_account_token, account, self.name, request)["status"]["token"]
