//! What the tests of drains share. Every podherd on a cluster competes for every drain, so each test has
//! a control plane of its own. The nodes and their pods are simulated.

use podherd::api::{Drain, DrainNodeRequest, ListDrainsRequest, OverrideBudgets};
use serde_json::{Value, json};

use crate::support::{pods::merged, *};

/// A node and a namespace for one case.
pub struct Site<'a> {
    pub cluster: &'a Cluster,
    pub node: Value,
    pub namespace: String,
}

impl<'a> Site<'a> {
    pub async fn new(cluster: &'a Cluster) -> Self {
        Self { cluster, node: cluster.new_node().await, namespace: cluster.new_namespace().await }
    }

    pub fn name(&self) -> &str {
        name(&self.node)
    }

    pub fn request(&self) -> DrainNodeRequest {
        drain_of(self.name())
    }

    pub async fn node_now(&self) -> Value {
        self.cluster.current(&self.node).await.unwrap()
    }

    /// A running task. With no grace period, it is gone as soon as it is evicted.
    pub async fn task(&self, name: &str, extra: Value) -> Value {
        let quick = json!({"spec": {"terminationGracePeriodSeconds": 0}});
        let pod = merged(merged(pods::task_on(self.name(), &self.namespace, name), quick), extra);
        self.run(&self.cluster.create(&pod).await).await
    }

    /// A running pod that is not a task. Its controller is of a kind that nothing acts on.
    pub async fn service(&self, name: &str, extra: Value) -> Value {
        self.task(name, merged(merged(owned_by("Widget"), json!({"spec": {"restartPolicy": "Always"}})), extra)).await
    }

    pub async fn run(&self, pod: &Value) -> Value {
        let containers = pod["spec"]["containers"].as_array().unwrap().iter();
        let states = Vec::from_iter(containers.map(|container| (container["name"].as_str().unwrap(), pods::running())));
        self.cluster.set_status(pod, pods::status("Running", &states)).await
    }

    /// A budget over the pods labelled `app=web`, once the disruption controller has counted `healthy` of them.
    pub async fn budget(&self, name: &str, min_available: u32, healthy: u32) -> Value {
        let budget = json!({
            "apiVersion": "policy/v1", "kind": "PodDisruptionBudget",
            "metadata": {"namespace": self.namespace, "name": name},
            "spec": {"minAvailable": min_available, "selector": {"matchLabels": {"app": "web"}}},
        });
        self.cluster.create(&budget).await;
        eventually("the budget's status", async || {
            self.cluster.current(&budget).await.filter(|budget| budget["status"]["currentHealthy"] == healthy)
        })
        .await
    }

    /// A Deployment or StatefulSet, whose pods the real controller creates.
    pub async fn workload(&self, kind: &str, replicas: u32, spec: Value) {
        let pod = json!({"terminationGracePeriodSeconds": 0, "containers": [pods::container("worker", "true")]});
        let template = merged(web(), json!({"spec": merged(pod, spec)}));
        let workload = json!({
            "apiVersion": "apps/v1", "kind": kind, "metadata": {"namespace": self.namespace, "name": "web"},
            "spec": {"replicas": replicas, "selector": {"matchLabels": {"app": "web"}}, "template": template},
        });
        self.cluster.create(&workload).await;
    }

    pub async fn pods(&self) -> Vec<Value> {
        let list = self.cluster.get(&format!("/api/v1/namespaces/{}/pods", self.namespace)).await.unwrap();
        let typed = |pod: &Value| merged(pod.clone(), json!({"apiVersion": "v1", "kind": "Pod"}));
        list["items"].as_array().unwrap().iter().map(typed).collect()
    }

    /// Plays the scheduler and the kubelet for the next pod that has no node.
    pub async fn place_next(&self, node: &Value) -> Value {
        let unplaced = async || self.pods().await.into_iter().find(|pod| pod["spec"]["nodeName"].is_null());
        let pod = eventually("a pod to place", unplaced).await;
        let binding = json!({"metadata": {"name": name(&pod)}, "target": {"kind": "Node", "name": name(node)}});
        self.cluster.request("POST", &format!("{}/binding", path(&pod)), &binding).await;
        self.run(&pod).await
    }

    pub async fn assert_untouched(&self, pod: &Value) {
        let now = self.cluster.current(pod).await.expect("the pod should still exist");
        assert_eq!(now["metadata"]["resourceVersion"], pod["metadata"]["resourceVersion"], "{now:#}");
    }

    pub async fn is_in_service(&self) -> bool {
        let node = self.node_now().await;
        let is_marked = node["metadata"]["annotations"].to_string().contains("podherd")
            || node["metadata"]["labels"]["lifecycle-status"] == "draining";
        !is_marked && node["spec"]["unschedulable"].is_null()
    }

    pub async fn listed(&self, server: &Podherd) -> Option<Drain> {
        let drains = server.client().await.list_drains(ListDrainsRequest::default()).await.unwrap().into_inner().drains;
        drains.into_iter().find(|drain| drain.node == self.name())
    }

    pub async fn until_event(&self, reason: &str) {
        let path = format!("/api/v1/events?fieldSelector=involvedObject.name={},reason={reason}", self.name());
        eventually(reason, async || self.cluster.get(&path).await.unwrap()["items"].get(0).map(drop)).await;
    }
}

pub fn web() -> Value {
    json!({"metadata": {"labels": {"app": "web"}}})
}

pub fn owned_by(kind: &str) -> Value {
    let owner = json!({"apiVersion": "example.com/v1", "kind": kind, "name": "owner", "uid": "1", "controller": true});
    json!({"metadata": {"ownerReferences": [owner]}})
}

/// Forces at once, but for the interval.
pub fn force_every(interval: u64) -> Option<OverrideBudgets> {
    Some(OverrideBudgets {
        grace_period: seconds(0),
        interval: seconds(interval),
        min_pod_age: seconds(0),
        min_ready_sibling_age: seconds(0),
        min_unready_sibling_age: seconds(0),
    })
}

/// Denies the eviction of every pod named `guarded`, and returns once that is in effect for `pod`.
pub async fn deny_evictions(cluster: &Cluster, pod: &Value) -> Value {
    let (version, metadata) = ("admissionregistration.k8s.io/v1", json!({"name": "guard"}));
    let rule =
        json!({"apiGroups": [""], "apiVersions": ["*"], "operations": ["CREATE"], "resources": ["pods/eviction"]});
    let validation = json!({"expression": "request.name != 'guarded'", "message": "a backup is running"});
    let spec = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]});
    cluster
        .create(
            &json!({"apiVersion": version, "kind": "ValidatingAdmissionPolicy", "metadata": metadata, "spec": spec}),
        )
        .await;
    let spec = json!({"policyName": "guard", "validationActions": ["Deny"]});
    let binding =
        json!({"apiVersion": version, "kind": "ValidatingAdmissionPolicyBinding", "metadata": metadata, "spec": spec});
    cluster.create(&binding).await;
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name(pod)}});
    eventually("the policy to take effect", async || {
        let answer = cluster.try_request("POST", &format!("{}/eviction?dryRun=All", path(pod)), &eviction).await;
        answer.err().filter(|(_, message)| message.contains("a backup is running"))
    })
    .await;
    binding
}
