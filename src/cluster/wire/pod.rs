//! `core/v1` Pod. Tags are those of Kubernetes' `generated.proto`.

use std::time::Duration;

use super::{
    DecodeError, Decoder, Encoded, WireObject,
    field::{Lazy, Map, Quantity, Str, Time, messages},
    meta::{ObjectMeta, message, text},
    requests,
};
use crate::model::{self, ContainerKind, ContainerSpec, DeviceHealth, Phase, RestartPolicy, State};

/// How many kinds of device are kept of one container.
const MAX_DEVICES: usize = 16;

messages! {
    Pod {
        1 => metadata: ObjectMeta<'a>,
        2 => spec: PodSpec<'a>,
        3 => status: PodStatus<'a>,
    }
    PodSpec {
        1 => volumes: Vec<Volume<'a>>,
        2 => containers: Vec<Container<'a>>,
        3 => restart_policy: Str<'a>,
        4 => termination_grace_period_seconds: Option<i64>,
        5 => active_deadline_seconds: Option<i64>,
        10 => node_name: Str<'a>,
        11 => host_network: bool,
        20 => init_containers: Vec<Container<'a>>,
        22 => tolerations: Vec<Toleration<'a>>,
        25 => priority: i32,
        32 => overhead: Map<'a, Quantity<'a>>,
        40 => resources: Resources<'a>,
    }
    /// JSON inlines the volume's source, which protobuf nests. No field has tag 0.
    Volume {
        0 => empty_dir: Option<EmptyDir<'a>>,
        0 => host_path: Option<Lazy<'a>>,
        2 => volume_source: VolumeSource<'a>,
    }
    VolumeSource {
        1 => host_path: Option<Lazy<'a>>,
        2 => empty_dir: Option<EmptyDir<'a>>,
    }
    EmptyDir {
        2 => size_limit: Option<Quantity<'a>>,
    }
    Toleration {
        1 => key: Str<'a>,
        2 => operator: Str<'a>,
        4 => effect: Str<'a>,
    }
    Container {
        1 => name: Str<'a>,
        2 => image: Str<'a>,
        7 => env: Vec<Lazy<'a>>,
        8 => resources: Resources<'a>,
        9 => volume_mounts: Vec<Lazy<'a>>,
        10 => liveness_probe: Option<Probe<'a>>,
        12 => lifecycle: Lifecycle<'a>,
        22 => startup_probe: Option<Probe<'a>>,
        24 => restart_policy: Str<'a>,
        25 => restart_policy_rules: Vec<RestartRule<'a>>,
    }
    VolumeMount {
        5 => mount_propagation: Str<'a>,
    }
    Probe {
        3 => timeout_seconds: Option<i32>,
        4 => period_seconds: Option<i32>,
        6 => failure_threshold: Option<i32>,
    }
    Lifecycle {
        1 => post_start: Option<Lazy<'a>>,
    }
    EnvVar {
        1 => name: Str<'a>,
        2 => value: Str<'a>,
    }
    Resources {
        1 => limits: Map<'a, Quantity<'a>>,
        2 => requests: Map<'a, Quantity<'a>>,
        3 => claims: Vec<ResourceClaim<'a>>,
    }
    ResourceClaim {
        1 => name: Str<'a>,
    }
    RestartRule {
        1 => action: Str<'a>,
        2 => exit_codes: ExitCodes<'a>,
    }
    ExitCodes {
        1 => operator: Str<'a>,
        2 => values: Vec<i32>,
    }
    PodStatus {
        1 => phase: Str<'a>,
        2 => conditions: Vec<Condition<'a>>,
        3 => message: Str<'a>,
        4 => reason: Str<'a>,
        #[serde(rename = "podIP")]
        6 => pod_ip: Str<'a>,
        7 => start_time: Time,
        8 => container_statuses: Vec<ContainerStatus<'a>>,
        10 => init_container_statuses: Vec<ContainerStatus<'a>>,
        #[serde(rename = "podIPs")]
        12 => pod_ips: Vec<PodIp<'a>>,
        17 => observed_generation: i64,
    }
    PodIp {
        1 => ip: Str<'a>,
    }
    Condition {
        1 => r#type: Str<'a>,
        2 => status: Str<'a>,
        4 => last_transition_time: Time,
        5 => reason: Str<'a>,
        6 => message: Str<'a>,
    }
    ContainerStatus {
        1 => name: Str<'a>,
        2 => state: ContainerState<'a>,
        3 => last_state: ContainerState<'a>,
        5 => restart_count: i32,
        11 => resources: Option<Lazy<'a>>,
        14 => allocated_resources_status: Vec<ResourceStatus<'a>>,
    }
    ResourceStatus {
        1 => name: Str<'a>,
        2 => resources: Vec<ResourceHealth<'a>>,
    }
    ResourceHealth {
        #[serde(rename = "resourceID")]
        1 => resource_id: Str<'a>,
        2 => health: Str<'a>,
    }
    ContainerState {
        1 => waiting: Option<Waiting<'a>>,
        2 => running: Option<Running<'a>>,
        3 => terminated: Option<Terminated<'a>>,
    }
    Waiting {
        1 => reason: Str<'a>,
        2 => message: Str<'a>,
    }
    Running {
        1 => started_at: Time,
    }
    Terminated {
        1 => exit_code: Option<i32>,
        3 => reason: Str<'a>,
        4 => message: Str<'a>,
        5 => started_at: Time,
        6 => finished_at: Time,
    }
}

impl WireObject for model::Pod {
    const API: &'static str = "/api/v1";

    fn decode(encoded: &Encoded<'_>, decoder: &Decoder) -> Result<Self, DecodeError> {
        let Pod { metadata, spec, status, .. } = encoded.0.read()?;
        let policy = spec.restart_policy.parse().unwrap_or_default();
        let all_containers = || spec.init_containers.iter().chain(&spec.containers);
        let init = spec.init_containers.iter().map(|init| {
            let native = init.restart_policy.parse() == Ok(RestartPolicy::Always);
            let kind = if native { ContainerKind::NativeSidecar } else { ContainerKind::Init };
            let status = init.status_in(&status.init_container_statuses);
            container(init.spec(kind, policy, status), status, decoder)
        });
        let has_renamed_spark = metadata.labels.get("spark-role").is_some()
            && !spec.containers.iter().any(|container| container.name.starts_with("spark-kubernetes-"));
        let regular = spec.containers.iter().map(|regular| {
            let status = regular.status_in(&status.container_statuses);
            let is_renamed_spark = has_renamed_spark && regular.runs_spark();
            let spec = ContainerSpec { is_renamed_spark, ..regular.spec(ContainerKind::Regular, policy, status) };
            container(spec, status, decoder)
        });
        let empty_dirs =
            || spec.volumes.iter().filter_map(|it| it.empty_dir.as_ref().or(it.volume_source.empty_dir.as_ref()));
        let statuses = || status.init_container_statuses.iter().chain(&status.container_statuses);
        let devices = all_containers().flat_map(|it| it.devices(statuses().find(|status| *status.name == *it.name)));
        let resources = model::PodResources { memory_limit: spec.resources.memory_limit(), devices: devices.collect() };
        let uncorrected = status.uncorrected();
        let mut meta = decoder.bound_labels(metadata.reduce(|annotation| decoder.wants(annotation)));
        // A service's replicas have the same labels. Those of tasks differ.
        if policy == RestartPolicy::Always {
            meta.labels = meta.labels.shared_in(&decoder.shared.labels);
        }

        Ok(Self {
            meta,
            deletion: metadata.deletion_timestamp.get().map(|deadline| model::Deletion {
                deadline,
                grace_period: seconds(metadata.deletion_grace_period_seconds),
            }),
            has_generated_name: metadata.has_generated_name(),
            finalizers: metadata.finalizers.iter().map(text).collect(),
            controller: metadata.controller().map(|owner| decoder.shared.owners.share(owner.into())),

            node: text(&spec.node_name),
            restart_policy: policy,
            grace_period: seconds(spec.termination_grace_period_seconds.unwrap_or(30)),
            active_deadline: spec.active_deadline_seconds.map(seconds),
            priority: spec.priority,
            requests: requests::of(&spec),
            host_network: spec.host_network,
            tolerates_cordon: spec.tolerations.iter().any(Toleration::covers_cordon),
            has_empty_dir: empty_dirs().next().is_some(),
            has_storage_limit: empty_dirs().any(|volume| volume.size_limit.is_some())
                || all_containers().any(|it| it.resources.limits.get("ephemeral-storage").is_some()),
            propagates_mounts: spec
                .volumes
                .iter()
                .any(|it| it.host_path.is_some() || it.volume_source.host_path.is_some())
                && all_containers().any(Container::propagates_mounts),
            is_container_set: metadata.labels.get("workflows.argoproj.io/workflow").is_some()
                && all_containers().any(Container::carries_container_set),
            resources: (resources != model::PodResources::default()).then(|| resources.into()),
            containers: init.chain(regular).collect(),

            phase: match uncorrected {
                Some(_) => Phase::Succeeded,
                None if status.phase.is_empty() => Phase::Pending,
                None => status.phase.parse().unwrap_or(Phase::Unknown),
            },
            reason: text(uncorrected.map_or(&status.reason, |it| &it.reason)),
            message: message(uncorrected.map_or(&status.message, |it| &it.message)),
            correction: uncorrected.map(|_| {
                Box::new(model::Correction { reason: text(&status.reason), message: message(&status.message) })
            }),
            observed_generation: status.observed_generation,
            ips: status.ips(),
            ready: status.condition("Ready", "True").is_some(),
            scheduled_at: status.condition("PodScheduled", "True").and_then(|it| it.last_transition_time.get()),
            start_time: status.start_time.get(),
            unscheduled: status.condition("PodScheduled", "False").map(Condition::boxed),
            disruption: status.condition("DisruptionTarget", "True").map(Condition::boxed),
            restarting_all: status.condition("AllContainersRestarting", "True").is_some(),
            no_sandbox: status.condition("PodReadyToStartContainers", "False").map(Condition::boxed),
            unusual_conditions: status.conditions.iter().filter(|it| it.is_unusual()).map(Condition::reduce).collect(),
        })
    }
}

fn seconds(seconds: i64) -> Duration {
    Duration::from_secs(seconds.try_into().unwrap_or_default())
}

impl Toleration<'_> {
    fn covers_cordon(&self) -> bool {
        let any_key = self.key.is_empty() && &*self.operator == "Exists";
        matches!(&*self.effect, "" | "NoSchedule") && (any_key || &*self.key == "node.kubernetes.io/unschedulable")
    }
}

fn container(spec: ContainerSpec, status: Option<&ContainerStatus<'_>>, decoder: &Decoder) -> model::Container {
    model::Container {
        spec: decoder.shared.containers.share(spec.into()),
        state: status.map(|status| status.state.reduce()).unwrap_or_default(),
        last_exit: status.and_then(|status| status.last_state.terminated.as_ref()).map(Terminated::reduce),
        restart_count: status.map_or(0, |status| status.restart_count),
    }
}

impl Container<'_> {
    fn status_in<'s, 'a>(&self, statuses: &'s [ContainerStatus<'a>]) -> Option<&'s ContainerStatus<'a>> {
        statuses.iter().find(|status| *status.name == *self.name)
    }

    fn spec(
        &self,
        kind: ContainerKind,
        pod_policy: RestartPolicy,
        status: Option<&ContainerStatus<'_>>,
    ) -> ContainerSpec {
        let rule = |rule: &RestartRule<'_>| model::RestartRule {
            restarts_all: &*rule.action == "RestartAllContainers",
            applies_to_listed: &*rule.exit_codes.operator != "NotIn",
            exit_codes: rule.exit_codes.values.as_slice().into(),
        };
        let probe = |probe: &Probe<'_>| {
            Box::new(model::Probe {
                period_seconds: probe.period_seconds.unwrap_or(10),
                timeout_seconds: probe.timeout_seconds.unwrap_or(1),
                failure_threshold: probe.failure_threshold.unwrap_or(3),
            })
        };
        let wanted_limit = self.resources.memory_limit();
        let old_limit =
            status.and_then(ContainerStatus::limit_at_oom_kill).filter(|it| bytes(it) != bytes(&wanted_limit));
        ContainerSpec {
            liveness_probe: self.liveness_probe.as_ref().map(probe),
            startup_probe: self.startup_probe.as_ref().map(probe),
            name: text(&self.name),
            image: text(&self.image),
            kind,
            restart_policy: self.restart_policy.parse().unwrap_or(pod_policy),
            restart_rules: self.restart_policy_rules.iter().map(rule).collect(),
            is_resize_pending: old_limit.is_some() && !wanted_limit.is_empty(),
            memory_limit: old_limit.filter(|_| !wanted_limit.is_empty()).unwrap_or(wanted_limit),
            has_probe_or_hook: self.liveness_probe.is_some()
                || self.startup_probe.is_some()
                || self.lifecycle.post_start.is_some(),
            is_renamed_spark: false,
        }
    }

    fn devices(&self, status: Option<&ContainerStatus<'_>>) -> Vec<model::Device> {
        let limits = self.resources.limits.0.iter();
        let extended =
            limits.filter(|(name, amount)| name.contains('/') && &*amount.0 != "0").map(|(name, _)| text(name));
        let claimed = self.resources.claims.iter().map(|claim| format!("claim:{}", &*claim.name).into());
        let reports = status.map_or(&[][..], |status| &status.allocated_resources_status);
        let mut resources: Vec<model::Text> =
            extended.chain(claimed).chain(reports.iter().map(ResourceStatus::resource)).collect();
        resources.sort();
        resources.dedup();
        let device = |resource: model::Text| {
            let units = || reports.iter().filter(|it| it.resource() == resource).flat_map(|it| &it.resources);
            let health = match units().find(|unit| &*unit.health == "Unhealthy") {
                Some(unit) => DeviceHealth::Unhealthy(message(&unit.resource_id)),
                None if units().any(|unit| &*unit.health == "Healthy") => DeviceHealth::Healthy,
                None => DeviceHealth::Unreported,
            };
            model::Device { container: text(&self.name), resource, health }
        };
        resources.into_iter().take(MAX_DEVICES).map(device).collect()
    }

    /// Only Argo's template tells a `containerSet` member from a sidecar. Nothing of it is kept.
    fn carries_container_set(&self) -> bool {
        self.variables().any(|it| &*it.name == "ARGO_TEMPLATE" && it.value.contains("\"containerSet\":"))
    }

    /// Spark sets these variables on its own container only, whatever a pod template calls it.
    fn runs_spark(&self) -> bool {
        self.variables().any(|it| matches!(&*it.name, "SPARK_DRIVER_BIND_ADDRESS" | "SPARK_EXECUTOR_ID"))
    }

    fn propagates_mounts(&self) -> bool {
        let mut mounts = self.volume_mounts.iter().filter_map(|mount| mount.read::<VolumeMount<'_>>().ok());
        mounts.any(|mount| &*mount.mount_propagation == "Bidirectional")
    }

    fn variables(&self) -> impl Iterator<Item = EnvVar<'_>> {
        self.env.iter().filter_map(|variable| variable.read().ok())
    }
}

impl Resources<'_> {
    fn memory_limit(&self) -> model::Text {
        self.limits.get("memory").map(|limit| text(&limit.0)).unwrap_or_default()
    }
}

/// A quantity's value, so that the kubelet's `1048576` equals the user's `1Mi`.
fn bytes(quantity: &str) -> Option<f64> {
    requests::value(quantity).map(f64::ceil)
}

impl ContainerStatus<'_> {
    /// The memory limit that was in force, which a resize of the spec does not change at once.
    fn limit_at_oom_kill(&self) -> Option<model::Text> {
        let exit = self.state.terminated.as_ref().or(self.last_state.terminated.as_ref())?;
        let resources = self.resources.as_ref().filter(|_| &*exit.reason == "OOMKilled")?;
        Some(resources.read::<Resources<'_>>().ok()?.memory_limit()).filter(|limit| !limit.is_empty())
    }
}

impl ResourceStatus<'_> {
    /// A claim is reported as `claim:NAME` or as `claim:NAME/REQUEST`.
    fn resource(&self) -> model::Text {
        let claim = self.name.split_once('/').filter(|_| self.name.starts_with("claim:"));
        claim.map_or(&*self.name, |(claim, _request)| claim).into()
    }
}

impl PodStatus<'_> {
    fn condition(&self, kind: &str, status: &str) -> Option<&Condition<'_>> {
        self.conditions.iter().find(|condition| &*condition.r#type == kind && &*condition.status == status)
    }

    /// What the kubelet said, where podherd has corrected that.
    fn uncorrected(&self) -> Option<&Condition<'_>> {
        if &*self.phase == "Failed" { self.condition(model::Correction::CONDITION, "True") } else { None }
    }

    fn ips(&self) -> Box<[model::Text]> {
        if self.pod_ips.is_empty() && !self.pod_ip.is_empty() {
            return [text(&self.pod_ip)].into();
        }
        self.pod_ips.iter().map(|address| text(&address.ip)).collect()
    }
}

impl Condition<'_> {
    pub(super) fn reduce(&self) -> model::Condition {
        model::Condition {
            kind: text(&self.r#type),
            is_true: &*self.status == "True",
            reason: text(&self.reason),
            message: message(&self.message),
            since: self.last_transition_time.get(),
        }
    }

    fn boxed(&self) -> Box<model::Condition> {
        Box::new(self.reduce())
    }

    fn is_unusual(&self) -> bool {
        match &*self.r#type {
            // Volcano announces an eviction by a reason of its own here.
            "Ready" => !matches!(&*self.reason, "" | "ContainersNotReady" | "PodCompleted" | "PodFailed"),
            model::Correction::CONDITION => false,
            other => !model::Condition::OF_EVERY_START.contains(&other),
        }
    }
}

impl ContainerState<'_> {
    fn reduce(&self) -> State {
        match (&self.terminated, &self.running, &self.waiting) {
            (Some(terminated), ..) => State::Terminated(terminated.reduce()),
            (_, Some(running), _) => State::Running { since: running.started_at.get() },
            (.., Some(waiting)) => State::Waiting { reason: text(&waiting.reason), message: message(&waiting.message) },
            _ => State::Unreported,
        }
    }
}

impl Terminated<'_> {
    fn reduce(&self) -> Box<model::Exit> {
        // The API server always sends an exit code. In a damaged file, its absence must not read as 0.
        let (code, reason) = self.exit_code.map_or((255, "Unknown".into()), |code| (code, text(&self.reason)));
        Box::new(model::Exit {
            code,
            reason,
            message: message(&self.message),
            started: self.started_at.get(),
            finished: self.finished_at.get(),
        })
    }
}
