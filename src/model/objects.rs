//! Every kind but the pod.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Condition, Meta, Owner, Pod, Selector, Text, Uid};
use crate::api;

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

impl Taint {
    /// Whether it keeps the pods away that don't tolerate it, and does not only make the node their last choice.
    pub fn bars_pods(&self) -> bool {
        self.effect != "PreferNoSchedule"
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeCondition {
    pub kind: Text,
    /// `None` is Kubernetes' `Unknown`.
    pub status: Option<bool>,
    pub reason: Text,
    pub message: Text,
    /// When its status last changed.
    pub since: Option<Timestamp>,
    pub heartbeat: Option<Timestamp>,
}

impl Node {
    pub fn has_taint(&self, key: &str) -> bool {
        self.taints.iter().any(|taint| taint.key == key)
    }

    /// All its taints for a patch, with one of this key and effect, or with none of this key.
    pub fn taints_with(&self, key: &str, effect: Option<&str>) -> Vec<Taint> {
        let added = effect.map(|effect| Taint { key: key.into(), effect: effect.into(), ..Taint::default() });
        self.taints.iter().filter(|taint| taint.key != key).cloned().chain(added).collect()
    }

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
    /// Why its controller can't count its pods, if it can't. It then allows no eviction.
    pub sync_failure: Option<Text>,
}

impl Budget {
    pub fn covers(&self, pod: &Pod) -> bool {
        self.meta.namespace == pod.meta.namespace
            && self.selector.as_ref().is_some_and(|selector| selector.matches(&pod.meta.labels))
    }
}

/// An Event about a pod, or about something that owns pods, such as a Job.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Event {
    pub meta: Meta,
    /// Whoever wrote the Event chose this, so it counts only within the Event's own namespace. Empty for other kinds.
    pub pod_uid: Uid,
    /// The same for an owner. Kept are a Job's `FailedCreate`, `CronJob::REFUSALS` and Kueue's Events.
    pub owner_uid: Uid,
    /// The container that it is about, if it names one.
    pub container: Text,
    pub is_warning: bool,
    pub reason: Text,
    pub message: Text,
    pub count: i32,
    pub first_time: Option<Timestamp>,
    pub last_time: Option<Timestamp>,
    /// For a liveness probe's failures, the `count` and `last_time` of the latest earlier versions, oldest first.
    pub earlier_counts: Box<[(i32, Timestamp)]>,
}

/// A namespace that is labelled for the webhooks. No other is watched.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProtectedNamespace {
    pub meta: Meta,
}

impl ProtectedNamespace {
    pub const LABEL: &str = "podherd.dev/protect=true";

    /// The prefix is reserved for Kubernetes' own namespaces, which are never protected.
    pub fn is_system(name: &str) -> bool {
        name.starts_with("kube-")
    }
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
        reason!=SuccessfulCreate,reason!=SawCompletedJob,reason!=JobAlreadyActive,reason!=RegisteredNode,\
        reason!=VerdictDiffers,involvedObject.kind!=Deployment,involvedObject.kind!=ReplicaSet,\
        involvedObject.kind!=HorizontalPodAutoscaler,involvedObject.kind!=PersistentVolumeClaim,\
        involvedObject.kind!=Workflow,involvedObject.kind!=SparkApplication";

    /// The UID of the pod or the owner that it is about.
    pub fn subject(&self) -> &Uid {
        if self.pod_uid.is_empty() { &self.owner_uid } else { &self.pod_uid }
    }

    /// Keeps the times of a liveness probe's latest failures, of which Kubernetes keeps only the count.
    pub fn keep_earlier_counts(&mut self, earlier: &Self) {
        const KEPT: usize = 32;
        if self.reason != "Unhealthy" || !self.message.contains("Liveness") {
            return;
        }
        let mut counts = earlier.earlier_counts.to_vec();
        counts.extend(earlier.last_time.filter(|_| earlier.count < self.count).map(|time| (earlier.count, time)));
        self.earlier_counts = counts[counts.len().saturating_sub(KEPT)..].into();
    }

    /// The kubelet says that the kernel killed a process since the whole node was out of memory.
    pub const SYSTEM_OOM: &str = "SystemOOM";

    /// Stands for a node's UID, which the kubelet leaves out of its Events.
    pub fn node_uid(name: &str) -> String {
        format!("Node/{name}")
    }

    /// Stands for a TrainJob's UID, which its Jobs don't know. Their JobSet has its name.
    pub fn train_job_uid(name: &str) -> String {
        format!("TrainJob/{name}")
    }

    /// The reason of podherd's own Event about a verdict. It is no evidence, so it is not watched.
    pub const VERDICT_DIFFERS: &str = "VerdictDiffers";

    pub fn is_watched(reason: &str) -> bool {
        !Self::WATCHED.split(',').any(|term| term.strip_prefix("reason!=") == Some(reason))
    }
}

impl From<&Event> for api::PodEvent {
    fn from(event: &Event) -> Self {
        Self {
            reason: event.reason.to_string(),
            message: event.message.to_string(),
            count: event.count,
            first_time: event.first_time.map(api::timestamp),
            last_time: event.last_time.map(api::timestamp),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Job {
    pub meta: Meta,
    /// Its name is from a `generateName`.
    pub has_generated_name: bool,
    /// When its deletion began, while a finalizer holds it.
    pub deleted_at: Option<Timestamp>,
    pub controller: Option<Box<Owner>>,

    pub parallelism: i32,
    pub goal: Goal,
    pub is_suspended: bool,
    /// Its `managedBy` names another controller, such as MultiKueue, which runs its pods somewhere else.
    pub is_managed_elsewhere: bool,
    pub backoff_limit: Option<i32>,
    pub backoff_limit_per_index: Option<i32>,
    /// The first that matches a failed pod applies.
    pub failure_rules: Box<[FailureRule]>,

    /// When it was started or last resumed.
    pub start_time: Option<Timestamp>,
    pub active: i32,
    pub ready: i32,
    pub succeeded: i32,
    pub failed: i32,
    /// How many pods have ended, and will be counted once the controller has removed their finalizer.
    pub uncounted: usize,
    /// Those that are true.
    pub conditions: Box<[Condition]>,
}

/// One rule of a Job's pod failure policy.
#[derive(Clone, Debug, PartialEq)]
pub struct FailureRule {
    pub action: FailureAction,
    /// It matches a pod with the condition `DisruptionTarget`.
    pub on_disruption: bool,
    pub on_exit_codes: Option<ExitCodes>,
    /// The container whose exit code counts. Empty means any.
    pub container: Text,
}

/// What a Job makes of a failed pod.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FailureAction {
    /// It uses up a try.
    #[default]
    Count,
    Ignore,
    /// The Job, or the pod's index, fails at once.
    Fail,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ExitCodes {
    pub listed: Box<[i32]>,
    /// Whether those match, or all others.
    pub matches_listed: bool,
}

/// Which pods have to succeed for a Job to. Stored as JSON, with the evidence of a Job that is ending.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Goal {
    /// `None` where one success is enough.
    pub completions: Option<i32>,
    pub is_indexed: bool,
    /// The success policy. Any one rule is enough.
    pub rules: Vec<SuccessRule>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SuccessRule {
    /// The first and last index of each range that counts. Empty means all indexes.
    pub ranges: Vec<(i32, i32)>,
    /// How many of them have to succeed. `None` means all.
    pub count: Option<i32>,
}

impl Job {
    /// Its controller, if that is of this kind.
    pub fn controlled_by(&self, kind: &str) -> Option<&Owner> {
        self.controller.as_deref().filter(|owner| owner.kind == kind)
    }

    /// The name of the CronJob that controls it, or else nothing.
    pub fn cron_job(&self) -> &str {
        self.controlled_by("CronJob").map_or("", |owner| &owner.name)
    }

    /// The `owner_uid`s of the Events that can bear on it: its own, and those of the objects above it.
    pub fn lineage(&self) -> impl Iterator<Item = Text> + use<> {
        let controller = self.controller.as_ref().map(|owner| owner.uid.clone());
        let train_job = self.controlled_by("JobSet").map(|set| Event::train_job_uid(&set.name).into());
        [Some(Text::new(&self.meta.uid)), controller, train_job].into_iter().flatten()
    }

    pub fn has_had_pods(&self) -> bool {
        self.active > 0 || self.succeeded > 0 || self.failed > 0
    }

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.kind == kind)
    }

    /// What it would make of `pod`, if that were evicted and its unfinished containers exited with `code`.
    pub fn action_on_eviction(&self, pod: &Pod, code: i32) -> FailureAction {
        let matches = |rule: &&FailureRule| {
            let is_cut_short = rule.container.is_empty()
                || pod.container(&rule.container).is_some_and(|container| container.exit().is_none());
            let has_code = rule.on_exit_codes.as_ref().is_some_and(|it| it.listed.contains(&code) == it.matches_listed);
            rule.on_disruption || is_cut_short && has_code
        };
        self.failure_rules.iter().find(matches).map(|rule| rule.action).unwrap_or_default()
    }

    /// Whether its outcome is decided, though its pods may still be stopping.
    pub fn has_result(&self) -> bool {
        ["Complete", "SuccessCriteriaMet", "Failed", "FailureTarget"].iter().any(|kind| self.condition(kind).is_some())
    }

    /// Whether Kubernetes is done with it.
    pub fn has_finished(&self) -> bool {
        self.condition("Complete").or(self.condition("Failed")).is_some()
    }

    /// Whether it has fewer pods than its controller wants.
    pub fn lacks_pods(&self) -> bool {
        let left = match self.goal.completions {
            Some(completions) => completions.saturating_sub(self.succeeded),
            None if self.succeeded > 0 => 0,
            None => i32::MAX,
        };
        !self.is_suspended && self.active < self.parallelism.min(left)
    }
}
