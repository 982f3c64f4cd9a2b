//! Nodes, budgets, Events, namespaces and Services. Tags are those of Kubernetes' `generated.proto`.

use std::net::Ipv4Addr;

use super::{
    DecodeError, Decoder, Encoded, WireObject,
    field::{Map, Str, Time, messages},
    meta::{LabelSelector, ObjectMeta, equality_selector, message, text},
    pod::Condition,
};
use crate::model::{self, Uid};

messages! {
    Node {
        1 => metadata: ObjectMeta<'a>,
        2 => spec: NodeSpec<'a>,
        3 => status: NodeStatus<'a>,
    }
    NodeSpec {
        #[serde(rename = "providerID")]
        3 => provider_id: Str<'a>,
        4 => unschedulable: bool,
        5 => taints: Vec<Taint<'a>>,
    }
    Taint {
        1 => key: Str<'a>,
        2 => value: Str<'a>,
        3 => effect: Str<'a>,
        4 => time_added: Time,
    }
    NodeStatus {
        4 => conditions: Vec<NodeCondition<'a>>,
        5 => addresses: Vec<NodeAddress<'a>>,
        10 => volumes_attached: Vec<AttachedVolume<'a>>,
    }
    NodeCondition {
        1 => r#type: Str<'a>,
        2 => status: Str<'a>,
        3 => last_heartbeat_time: Time,
        4 => last_transition_time: Time,
        5 => reason: Str<'a>,
        6 => message: Str<'a>,
    }
    NodeAddress {
        1 => r#type: Str<'a>,
        2 => address: Str<'a>,
    }
    AttachedVolume {
        1 => name: Str<'a>,
    }

    Budget {
        1 => metadata: ObjectMeta<'a>,
        2 => spec: BudgetSpec<'a>,
        3 => status: BudgetStatus<'a>,
    }
    BudgetSpec {
        2 => selector: Option<LabelSelector<'a>>,
        4 => unhealthy_pod_eviction_policy: Str<'a>,
    }
    BudgetStatus {
        1 => observed_generation: i64,
        3 => disruptions_allowed: i32,
        4 => current_healthy: i32,
        5 => desired_healthy: i32,
        6 => expected_pods: i32,
        7 => conditions: Vec<Condition<'a>>,
    }

    /// The aliases are for files in the `events.k8s.io` form.
    Event {
        1 => metadata: ObjectMeta<'a>,
        #[serde(alias = "regarding")]
        2 => involved_object: ObjectReference<'a>,
        3 => reason: Str<'a>,
        #[serde(alias = "note")]
        4 => message: Str<'a>,
        #[serde(alias = "deprecatedFirstTimestamp")]
        6 => first_timestamp: Time,
        #[serde(alias = "deprecatedLastTimestamp")]
        7 => last_timestamp: Time,
        #[serde(alias = "deprecatedCount")]
        8 => count: i32,
        9 => r#type: Str<'a>,
        10 => event_time: Time,
        11 => series: EventSeries<'a>,
    }
    ObjectReference {
        1 => kind: Str<'a>,
        3 => name: Str<'a>,
        4 => uid: Str<'a>,
        7 => field_path: Str<'a>,
    }
    EventSeries {
        1 => count: i32,
        2 => last_observed_time: Time,
    }

    Namespace {
        1 => metadata: ObjectMeta<'a>,
    }

    Service {
        1 => metadata: ObjectMeta<'a>,
        2 => spec: ServiceSpec<'a>,
    }
    ServiceSpec {
        1 => ports: Vec<ServicePort<'a>>,
        2 => selector: Map<'a>,
    }
    ServicePort {
        1 => name: Str<'a>,
        3 => port: i32,
    }
}

impl WireObject for model::Node {
    const API: &'static str = "/api/v1";
    const NAMESPACED: bool = false;

    fn decode(encoded: &Encoded<'_>, _: &Decoder) -> Result<Self, DecodeError> {
        let Node { metadata, spec, status, .. } = encoded.0.read()?;
        let ipv4 = |kind: &str| {
            let mut addresses = status.addresses.iter();
            addresses.find(|it| &*it.r#type == kind && it.address.parse::<Ipv4Addr>().is_ok())
        };
        let condition = |condition: &NodeCondition<'_>| model::NodeCondition {
            kind: text(&condition.r#type),
            status: matches!(&*condition.status, "True" | "False").then(|| &*condition.status == "True"),
            reason: text(&condition.reason),
            message: message(&condition.message),
            since: condition.last_transition_time.get(),
            heartbeat: condition.last_heartbeat_time.get(),
        };
        let taint = |taint: &Taint<'_>| model::Taint {
            key: text(&taint.key),
            value: text(&taint.value),
            effect: text(&taint.effect),
            time_added: taint.time_added.get(),
        };
        Ok(Self {
            meta: metadata.reduce(|_| true),
            is_being_deleted: metadata.deletion_timestamp.get().is_some(),
            unschedulable: spec.unschedulable,
            taints: spec.taints.iter().map(taint).collect(),
            provider_id: text(&spec.provider_id),
            ipv4: ipv4("InternalIP").or_else(|| ipv4("ExternalIP")).map(|it| text(&it.address)).unwrap_or_default(),
            conditions: status.conditions.iter().map(condition).collect(),
            volumes_attached: status.volumes_attached.iter().map(|volume| text(&volume.name)).collect(),
        })
    }
}

impl WireObject for model::Budget {
    const API: &'static str = "/apis/policy/v1";

    fn decode(encoded: &Encoded<'_>, _: &Decoder) -> Result<Self, DecodeError> {
        let Budget { metadata, spec, status, .. } = encoded.0.read()?;
        let sync_failure = status.conditions.iter().find(|condition| &*condition.reason == "SyncFailed");
        Ok(Self {
            meta: metadata.reduce(|_| false),
            selector: spec.selector.as_ref().and_then(LabelSelector::reduce),
            always_allow_unhealthy: &*spec.unhealthy_pod_eviction_policy == "AlwaysAllow",
            observed_generation: status.observed_generation,
            disruptions_allowed: status.disruptions_allowed,
            current_healthy: status.current_healthy,
            desired_healthy: status.desired_healthy,
            expected_pods: status.expected_pods,
            sync_failure: sync_failure.map(|condition| message(&condition.message)),
        })
    }
}

impl WireObject for model::Event {
    const API: &'static str = "/api/v1";
    const FILTER: Option<(&'static str, &'static str)> = Some(("fieldSelector", Self::WATCHED));
    const IS_LISTED_IN_PIECES: bool = true;

    fn decode(encoded: &Encoded<'_>, _: &Decoder) -> Result<Self, DecodeError> {
        let event: Event<'_> = encoded.0.read()?;
        // The scheduler writes the newer `events.k8s.io` fields, the kubelet the older ones.
        let first_time =
            event.first_timestamp.get().or(event.event_time.get()).or(event.metadata.creation_timestamp.get());
        let uid = || Uid::from(&*event.involved_object.uid);
        let (pod_uid, owner_uid) = match (&*event.involved_object.kind, &*event.reason) {
            ("Pod", _) => (uid(), Uid::default()),
            ("CronJob", reason) if model::CronJob::REFUSALS.contains(&reason) => (Uid::default(), uid()),
            ("Node", Self::SYSTEM_OOM) => (Uid::default(), Self::node_uid(&event.involved_object.name).into()),
            ("TrainJob", "Stopped" | "CreatedWorkload") => {
                (Uid::default(), Self::train_job_uid(&event.involved_object.name).into())
            }
            ("Job", "FailedCreate") | (_, "Stopped" | "CreatedWorkload") => (Uid::default(), uid()),
            _ => Default::default(),
        };
        Ok(Self {
            meta: event.metadata.reduce(|_| false),
            pod_uid,
            owner_uid,
            container: container_in(&event.involved_object.field_path).unwrap_or_default().into(),
            is_warning: &*event.r#type != "Normal",
            reason: text(&event.reason),
            message: message(event.message.trim_start_matches("(combined from similar events): ")),
            count: event.count.max(event.series.count).max(1),
            first_time,
            last_time: event.series.last_observed_time.get().or(event.last_timestamp.get()).or(first_time),
            earlier_counts: Box::default(),
        })
    }

    fn is_wanted(&self) -> bool {
        !self.pod_uid.is_empty() || !self.owner_uid.is_empty()
    }
}

impl WireObject for model::ProtectedNamespace {
    const API: &'static str = "/api/v1";
    const NAMESPACED: bool = false;
    const FILTER: Option<(&'static str, &'static str)> = Some(("labelSelector", Self::LABEL));

    fn decode(encoded: &Encoded<'_>, _: &Decoder) -> Result<Self, DecodeError> {
        Ok(Self { meta: encoded.0.read::<Namespace<'_>>()?.metadata.reduce(|_| false) })
    }

    fn is_wanted(&self) -> bool {
        !Self::is_system(&self.meta.name)
    }
}

/// The name in a path such as `spec.containers{worker}`.
fn container_in(field_path: &str) -> Option<&str> {
    let (_, rest) = field_path.split_once('{')?;
    rest.strip_suffix('}')
}

impl WireObject for model::Service {
    const API: &'static str = "/api/v1";
    const FILTER: Option<(&'static str, &'static str)> = Some(("labelSelector", model::SPARK_APP_LABEL));

    fn decode(encoded: &Encoded<'_>, _: &Decoder) -> Result<Self, DecodeError> {
        let Service { metadata, spec, .. } = encoded.0.read()?;
        Ok(Self {
            meta: metadata.reduce(|_| false),
            selector: equality_selector(&spec.selector),
            ports: spec.ports.iter().map(|port| (text(&port.name), port.port)).collect(),
        })
    }
}
