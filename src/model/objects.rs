//! Every kind but the pod.

use jiff::Timestamp;

use super::{Meta, Pod, Selector, Text, Uid};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub meta: Meta,
    /// Its deletion has begun, and a finalizer holds it while its pods are removed.
    pub is_being_deleted: bool,
    pub unschedulable: bool,
    pub taints: Vec<Taint>,
    pub provider_id: Text,
    pub ipv4: Text,
    pub conditions: Vec<NodeCondition>,
    pub volumes_attached: Vec<Text>,
}

/// It has every field of Kubernetes' own, since a patch can only replace a node's taints as a whole.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Taint {
    pub key: Text,
    #[serde(skip_serializing_if = "Text::is_empty")]
    pub value: Text,
    pub effect: Text,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_added: Option<Timestamp>,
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
    pub expected_pods: i32,
}

impl Budget {
    pub fn covers(&self, pod: &Pod) -> bool {
        self.meta.namespace == pod.meta.namespace
            && self.selector.as_ref().is_some_and(|selector| selector.matches(&pod.meta.labels))
    }
}

/// An Event about a pod or a Job.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Event {
    pub meta: Meta,
    /// Whoever wrote the Event chose this, so it counts only within the Event's own namespace. Empty for other kinds.
    pub pod_uid: Uid,
    /// The same for a `FailedCreate` Event, by which a Job's controller says that it could not create a pod.
    pub job_uid: Uid,
    /// The container that it is about, if it names one.
    pub container: Text,
    pub is_warning: bool,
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

impl Event {
    /// Verdicts read warnings and some Normal Events, such as `Killing`, and Jobs read `FailedCreate`. A field selector
    /// has no "or", and the API server decodes every Event once for each watch. So there is one watch, which leaves
    /// out the commonest other kinds and the Events of an ordinary start.
    pub const WATCHED: &str = "reason!=Scheduled,reason!=Pulling,reason!=Pulled,reason!=Created,reason!=Started,\
        reason!=SuccessfulAttachVolume,reason!=AddedInterface,reason!=Nominated,reason!=TriggeredScaleUp,\
        reason!=SuccessfulCreate,involvedObject.kind!=Node,involvedObject.kind!=CronJob,\
        involvedObject.kind!=Deployment,involvedObject.kind!=ReplicaSet,involvedObject.kind!=HorizontalPodAutoscaler,\
        involvedObject.kind!=PersistentVolumeClaim,involvedObject.kind!=Workflow,involvedObject.kind!=SparkApplication";

    pub fn is_watched(reason: &str) -> bool {
        !Self::WATCHED.split(',').any(|term| term.strip_prefix("reason!=") == Some(reason))
    }
}
