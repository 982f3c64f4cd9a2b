//! A pod and its containers, and recognising those by name and image.

use std::{ops::Deref, sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::Deserialize;

use super::{Meta, Text};
use crate::api;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub meta: Meta,
    pub deletion: Option<Deletion>,
    pub finalizers: Box<[Text]>,
    pub controller: Option<Arc<Owner>>,
    /// Its name is from a `generateName`.
    pub has_generated_name: bool,

    /// Empty until the pod is scheduled.
    pub node: Text,
    pub restart_policy: RestartPolicy,
    pub grace_period: Duration,
    pub active_deadline: Option<Duration>,
    pub priority: i32,
    pub requests: Requests,
    pub host_network: bool,
    pub tolerates_cordon: bool,
    pub has_empty_dir: bool,
    pub has_storage_limit: bool,
    /// What a container mounts shows on the node, as with a JuiceFS mount pod or Alluxio's FUSE.
    pub propagates_mounts: bool,
    /// An Argo `containerSet`, all of whose members do the work.
    pub is_container_set: bool,
    /// Only where it has devices, or a memory limit for the whole pod.
    pub resources: Option<Box<PodResources>>,
    /// Init containers first, each with its status.
    pub containers: Box<[Container]>,

    /// These three are as the kubelet reported them, also where podherd has corrected them.
    pub phase: Phase,
    pub reason: Text,
    pub message: Text,
    pub correction: Option<Box<Correction>>,
    /// The `metadata.generation` that the status describes; 0 where the kubelet doesn't say.
    pub observed_generation: i64,
    pub ips: Box<[Text]>,
    pub ready: bool,
    pub scheduled_at: Option<Timestamp>,
    pub start_time: Option<Timestamp>,
    /// `PodScheduled`, while false.
    pub unscheduled: Option<Box<Condition>>,
    /// `DisruptionTarget`, while true.
    pub disruption: Option<Box<Condition>>,
    /// `AllContainersRestarting` is true.
    pub restarting_all: bool,
    /// `PodReadyToStartContainers`, while false: the pod has no working sandbox.
    pub no_sandbox: Option<Box<Condition>>,
    /// The conditions that are not part of every pod's life, for fault rules to read.
    pub unusual_conditions: Box<[Condition]>,
}

/// What podherd's webhook wrote when it turned the kubelet's `Succeeded` into `Failed`.
#[derive(Clone, Debug, PartialEq)]
pub struct Correction {
    pub reason: Text,
    pub message: Text,
}

impl Correction {
    /// The condition that marks a corrected pod. It has the kubelet's own reason and message.
    pub const CONDITION: &str = "podherd.dev/ReportedSucceeded";
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodResources {
    pub memory_limit: Text,
    pub devices: Box<[Device]>,
}

/// An extended resource that a container has, such as `nvidia.com/gpu`, or a resource claim, as `claim:NAME`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Device {
    pub container: Text,
    pub resource: Text,
    pub health: DeviceHealth,
}

/// What `allocatedResourcesStatus` says.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum DeviceHealth {
    #[default]
    Unreported,
    Healthy,
    /// With the ID of the first device that is.
    Unhealthy(Text),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Deletion {
    /// `deletionTimestamp`: when the grace period ends.
    pub deadline: Timestamp,
    pub grace_period: Duration,
}

/// What the scheduler sets aside for a pod.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Requests {
    pub cpu_millis: u32,
    pub gpus: u32,
    pub memory_bytes: u64,
}

impl Requests {
    pub fn if_any(self) -> Option<api::Resources> {
        (self != Self::default()).then(|| api::Resources {
            cpu_millis: self.cpu_millis.into(),
            memory_bytes: self.memory_bytes.try_into().unwrap_or(i64::MAX),
            gpus: self.gpus.into(),
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Owner {
    pub kind: Text,
    pub name: Text,
    pub uid: Text,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Condition {
    pub kind: Text,
    pub is_true: bool,
    pub reason: Text,
    pub message: Text,
    pub since: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
pub enum Phase {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    Unknown,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Deserialize, strum::EnumString)]
pub enum RestartPolicy {
    #[default]
    Always,
    OnFailure,
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Probe {
    pub period_seconds: i32,
    pub timeout_seconds: i32,
    pub failure_threshold: i32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Container {
    /// Shared with the same container of other pods. Its fields read as the container's own.
    pub spec: Arc<ContainerSpec>,
    pub state: State,
    /// How the run before this one ended.
    pub last_exit: Option<Box<Exit>>,
    pub restart_count: i32,
}

impl Deref for Container {
    type Target = ContainerSpec;

    fn deref(&self) -> &ContainerSpec {
        &self.spec
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ContainerSpec {
    pub name: Text,
    pub image: Text,
    pub kind: ContainerKind,
    /// Its own policy, else the pod's.
    pub restart_policy: RestartPolicy,
    pub restart_rules: Box<[RestartRule]>,
    /// After an OOM kill, the limit that was in force.
    pub memory_limit: Text,
    /// It was OOM-killed before a resize of that limit had taken effect.
    pub is_resize_pending: bool,
    /// It has a liveness probe, a startup probe or a postStart hook, for which the kubelet may stop it.
    pub has_probe_or_hook: bool,
    pub liveness_probe: Option<Box<Probe>>,
    pub startup_probe: Option<Box<Probe>>,
    /// Spark made it a driver or an executor, under a name from a pod template.
    pub is_renamed_spark: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum ContainerKind {
    #[default]
    Regular,
    Init,
    NativeSidecar,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RestartRule {
    pub restarts_all: bool,
    /// Whether the rule applies to `exit_codes` or to all others.
    pub applies_to_listed: bool,
    pub exit_codes: Box<[i32]>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum State {
    #[default]
    Unreported,
    Waiting {
        reason: Text,
        message: Text,
    },
    Running {
        since: Option<Timestamp>,
    },
    Terminated(Box<Exit>),
}

#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Exit {
    pub code: i32,
    pub reason: Text,
    pub message: Text,
    pub started: Option<Timestamp>,
    pub finished: Option<Timestamp>,
}

impl Pod {
    pub fn container(&self, name: &str) -> Option<&Container> {
        self.containers.iter().find(|container| container.name == name)
    }

    /// Its phase as Kubernetes has it.
    pub fn stored_phase(&self) -> Phase {
        if self.correction.is_some() { Phase::Failed } else { self.phase }
    }

    pub fn regular_containers(&self) -> impl Iterator<Item = &Container> {
        self.containers.iter().filter(|container| container.kind == ContainerKind::Regular)
    }

    pub fn is_controlled_by(&self, kind: &str) -> bool {
        self.controller.as_ref().is_some_and(|owner| owner.kind == kind)
    }

    /// The Job that controls it, if one does.
    pub fn job(&self) -> Option<&Owner> {
        self.controller.as_deref().filter(|owner| owner.kind == "Job")
    }

    /// The exit with which `container` ended for good: nothing will restart it.
    pub fn final_exit<'a>(&self, container: &'a Container) -> Option<&'a Exit> {
        let exit = self.latest_exit(container)?;
        (!container.restarts_after(exit) && !self.is_undone_by_restart(exit)).then_some(exit)
    }

    /// How `container` ended, if it is not running now. A restart may yet follow.
    pub fn latest_exit<'a>(&self, container: &'a Container) -> Option<&'a Exit> {
        match &container.state {
            State::Terminated(exit) => Some(exit),
            // The kubelet reports a container that it has removed as waiting again.
            State::Waiting { .. } if self.phase.is_terminal() => container.last_exit.as_deref(),
            _ => None,
        }
    }

    /// Whether the exit is, or may be, part of a restart of all containers.
    fn is_undone_by_restart(&self, exit: &Exit) -> bool {
        let mut triggers = self.containers.iter().filter_map(|container| {
            let exit = container.exit()?;
            (exit.is_removal_for_restart() || container.rule_for(exit)?.restarts_all).then_some(exit)
        });
        // A pod that has ended is not restarted. The kubelet's stop of a sidecar at its end can match a rule too.
        let counts = |trigger: &Exit| !self.phase.is_terminal() || trigger.finished < exit.finished;
        self.restarting_all || triggers.any(counts)
    }

    /// Whether a container's rule may yet restart all of them.
    pub fn may_restart_all(&self) -> bool {
        let may_trigger = |container: &Container| match container.exit() {
            Some(exit) if container.rule_for(exit).is_some_and(|rule| rule.restarts_all) => true,
            Some(exit) if !container.restarts_after(exit) => false,
            _ => container.restart_rules.iter().any(|rule| rule.restarts_all),
        };
        !self.phase.is_terminal() && self.containers.iter().any(may_trigger)
    }

    pub fn devices(&self) -> &[Device] {
        self.resources.as_ref().map_or(&[], |resources| &resources.devices)
    }

    /// Keeps what an `earlier` version said of its devices. The kubelet stops reporting on those that it has taken back.
    pub fn keep_device_health(&mut self, earlier: &Self) {
        let devices = self.resources.iter_mut().flat_map(|resources| &mut resources.devices);
        for device in devices.filter(|device| device.health == DeviceHealth::Unreported) {
            let is_same = |it: &&Device| it.container == device.container && it.resource == device.resource;
            device.health = earlier.devices().iter().find(is_same).map(|it| it.health.clone()).unwrap_or_default();
        }
    }
}

impl Condition {
    /// They say nothing that a fault rule could use, so they are not kept.
    pub const OF_EVERY_START: [&str; 4] =
        ["PodScheduled", "PodReadyToStartContainers", "Initialized", "ContainersReady"];
}

impl Phase {
    pub fn is_terminal(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }

    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

impl Container {
    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Running { .. })
    }

    /// Its current exit, which a restart may yet replace.
    pub fn exit(&self) -> Option<&Exit> {
        match &self.state {
            State::Terminated(exit) => Some(exit),
            _ => None,
        }
    }

    /// Whether its process ever ran. A start that failed does not count.
    pub fn has_run(&self) -> bool {
        self.is_running() || self.exit().into_iter().chain(self.last_exit.as_deref()).any(Exit::ran)
    }

    /// When its current or last run began.
    pub fn started_at(&self) -> Option<Timestamp> {
        match &self.state {
            State::Running { since } => *since,
            _ => self.exit().or(self.last_exit.as_deref())?.started,
        }
    }

    /// It was removed for a restart of all containers, and has not started since.
    pub fn awaits_restart_in_place(&self) -> bool {
        matches!(self.state, State::Waiting { .. })
            && self.last_exit.as_deref().is_some_and(Exit::is_removal_for_restart)
    }

    pub fn restarts_after(&self, exit: &Exit) -> bool {
        self.rule_for(exit).is_some()
            || match self.restart_policy {
                RestartPolicy::Never => false,
                RestartPolicy::Always if self.kind != ContainerKind::Init => true,
                RestartPolicy::Always | RestartPolicy::OnFailure => {
                    exit.code != 0 || self.kind == ContainerKind::Init && exit.is_oom_kill()
                }
            }
    }

    fn rule_for(&self, exit: &Exit) -> Option<&RestartRule> {
        self.restart_rules.iter().find(|rule| rule.exit_codes.contains(&exit.code) == rule.applies_to_listed)
    }
}

impl Exit {
    pub fn is_oom_kill(&self) -> bool {
        self.reason == "OOMKilled"
    }

    /// It exited 0, and none of its processes was OOM-killed.
    pub fn is_clean(&self) -> bool {
        self.code == 0 && !self.is_oom_kill()
    }

    pub fn is_start_error(&self) -> bool {
        matches!(self.reason.as_str(), "StartError" | "ContainerCannotRun")
    }

    /// The kubelet lost track of the container and made the exit code up.
    pub fn is_lost(&self) -> bool {
        // A virtual kubelet reports exit 0 with these words for any container whose pod it deletes.
        matches!(self.reason.as_str(), "Unknown" | "ContainerStatusUnknown")
            || self.reason == "Terminated" && self.message.contains("may not reflect the real exit code")
            || self.is_removal_for_restart()
    }

    /// What the kubelet puts in place of the real exit when it restarts all of a pod's containers.
    pub fn is_removal_for_restart(&self) -> bool {
        self.reason == "RestartingAllContainers"
            || self.code == 137 && self.message.contains("RestartAllContainers in place")
    }

    /// False for a start that failed, and for an exit that was made up for a container that never started.
    pub fn ran(&self) -> bool {
        !self.is_start_error() && (self.started.is_some() || !self.is_lost() || self.is_removal_for_restart())
    }
}

/// A name in which `*` stands for any run of characters.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(transparent)]
pub struct Glob(pub String);

impl Glob {
    pub fn matches(&self, text: &str) -> bool {
        let Some((head, tail)) = self.0.split_once('*') else {
            return self.0 == text;
        };
        let (middle, last) = tail.rsplit_once('*').unwrap_or(("", tail));
        let between = text.strip_prefix(head).and_then(|rest| rest.strip_suffix(last));
        let skip_past = |rest: &'_ str, part: &str| rest.find(part).map(|at| at + part.len());
        between
            .and_then(|rest| middle.split('*').try_fold(rest, |rest, part| Some(&rest[skip_past(rest, part)?..])))
            .is_some()
    }
}

/// Matches a container that has one of the names, or an image from one of the repositories.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ContainerPattern {
    pub names: Vec<Glob>,
    pub images: Vec<Glob>,
}

impl ContainerPattern {
    pub fn matches(&self, container: &Container) -> bool {
        let (repository, _) = split_image(&container.image);
        self.names.iter().any(|name| name.matches(&container.name))
            || self.images.iter().any(|image| image.matches(repository))
    }
}

/// An image reference's repository and tag. A registry's port is not a tag, nor is a digest.
pub fn split_image(image: &str) -> (&str, Option<&str>) {
    let named = image.split_once('@').map_or(image, |(named, _digest)| named);
    match named.rsplit_once(':') {
        Some((repository, tag)) if !tag.contains('/') => (repository, Some(tag)),
        _ => (named, None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_matches_any_run() {
        let matches = |glob: &str, text| Glob(glob.into()).matches(text);
        assert!(matches("wait", "wait") && !matches("wait", "waiter"));
        assert!(matches("plugin-*", "plugin-") && matches("*/proxy*2", "a/b/proxyv2"));
        assert!(!matches("ab*ba", "aba") && !matches("*a*b*", "ba"));
    }

    #[test]
    fn ports_and_digests_are_not_tags() {
        assert_eq!(split_image("host:5000/proxyv2"), ("host:5000/proxyv2", None));
        assert_eq!(split_image("host:5000/proxyv2:1.20@sha256:ab"), ("host:5000/proxyv2", Some("1.20")));
    }
}
