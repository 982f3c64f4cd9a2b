//! Every kind but the pod.

use jiff::Timestamp;

use super::{Meta, Pod, Selector, Text, Uid};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub meta: Meta,
    pub unschedulable: bool,
    pub provider_id: Text,
    pub ipv4: Text,
    pub conditions: Vec<NodeCondition>,
    pub volumes_attached: Vec<Text>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeCondition {
    pub kind: Text,
    /// `None` is Kubernetes' `Unknown`.
    pub status: Option<bool>,
    pub heartbeat: Option<Timestamp>,
}

impl Node {
    pub fn condition(&self, kind: &str) -> Option<&NodeCondition> {
        self.conditions.iter().find(|condition| condition.kind == kind)
    }

    /// The kubelet has stopped reporting.
    pub fn is_unreachable(&self) -> bool {
        self.condition("Ready").is_some_and(|ready| ready.status.is_none())
    }
}

/// A PodDisruptionBudget.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Budget {
    pub meta: Meta,
    /// `None` covers no pod; an empty selector covers the namespace.
    pub selector: Option<Selector>,
    pub always_allow_unhealthy: bool,
    pub observed_generation: i64,
    pub disruptions_allowed: i32,
    pub current_healthy: i32,
    pub desired_healthy: i32,
}

impl Budget {
    pub fn covers(&self, pod: &Pod) -> bool {
        self.meta.namespace == pod.meta.namespace
            && self.selector.as_ref().is_some_and(|selector| selector.matches(&pod.meta.labels))
    }
}

/// A warning Event about a pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Event {
    pub meta: Meta,
    pub pod_uid: Uid,
    pub reason: Text,
    pub message: Text,
    pub count: i32,
    pub first_time: Option<Timestamp>,
    pub last_time: Option<Timestamp>,
}

/// The label that ties a Spark driver to its Service. Only Services that carry it are watched.
pub const SPARK_APP_LABEL: &str = "spark-app-selector";

/// A Spark driver's Service.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Service {
    pub meta: Meta,
    pub selector: Selector,
    pub ports: Vec<(Text, i32)>,
}

impl Service {
    pub fn selects(&self, pod: &Pod) -> bool {
        self.meta.namespace == pod.meta.namespace
            && !self.selector.0.is_empty()
            && self.selector.matches(&pod.meta.labels)
    }
}
