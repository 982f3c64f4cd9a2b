//! Everything configurable that task decisions depend on.

use std::{collections::HashSet, sync::Arc, time::Duration};

use serde::Deserialize;

use super::{
    fault::{FaultRule, FaultTable},
    notice::{DrainNotice, Sign},
    profile::{CleanedPods, Copied, Profile, ProfileConfig},
    roles::{Convention, Roles},
    verdict::Reason,
};
use crate::{
    model::{ContainerPattern, Node, Pod, Text, check_dns_label, time::Period},
    work::{Retention, Snapshot, workload},
};

pub const JOB_INDEX: &str = "batch.kubernetes.io/job-completion-index";

/// The `tasks` section of the configuration.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TaskConfig {
    pub retention: Period,
    pub max_retained: usize,
    pub max_retained_bytes: usize,
    /// The default depends on the store.
    pub history: Option<Period>,
    pub max_history_bytes: u64,
    pub stuck_after: Period,
    pub node_lost_after: Period,
    pub copy: Copied,
}

impl Default for TaskConfig {
    fn default() -> Self {
        Self {
            retention: Period::secs(24 * 3600),
            max_retained: 50_000,
            max_retained_bytes: 256 << 20,
            history: None,
            max_history_bytes: 10 << 30,
            stuck_after: Period::secs(300),
            node_lost_after: Period::secs(60),
            copy: Copied::default(),
        }
    }
}

#[derive(Debug)]
pub struct Rules {
    /// In the order in which they are tried.
    pub profiles: Vec<Profile>,
    pub retention: Retention,
    pub(super) node_lost_after: Duration,
    /// How long a verdict waits for its log to be read. `None` where no logs are kept.
    pub wait_for_tail: Option<Duration>,
    /// Whether tasks are described and judged by their nodes too.
    pub reads_nodes: bool,
    /// After how long a watch is renewed, which bounds how long a silent one goes unnoticed.
    pub watch_timeout: Duration,
    /// The longest that evictions from a node are refused. `None` where none is.
    pub max_hold: Option<Duration>,
    pub drain_notice: DrainNotice,
    pub(super) signs: Vec<Sign>,
    pub(super) faults: FaultTable,
    conventions: Vec<Convention>,
    known_sidecars: Vec<ContainerPattern>,
    /// For a pod that is not a task, or a stored task that no profile matches any more.
    plain: Profile,
}

impl Rules {
    pub fn new(
        config: &TaskConfig,
        configured: &[ProfileConfig],
        known_sidecars: Vec<ContainerPattern>,
    ) -> Result<Self, String> {
        let attributes = config.copy.clone().into_attributes().collect();
        let plain = Profile { stuck_after: config.stuck_after.0, attributes, ..Profile::default() };
        let built_in: Vec<ProfileConfig> =
            serde_saphyr::from_str(include_str!("profiles.yaml")).map_err(|error| error.to_string())?;
        let mut built_in: Vec<Profile> = built_in.into_iter().map(|config| plain.clone().with(config)).collect();

        let mut profiles = Vec::new();
        let mut names = HashSet::new();
        for config in configured {
            let name = &config.name;
            check_dns_label(name).map_err(|problem| format!("profile name: {problem}"))?;
            if !names.insert(name) {
                return Err(format!("the profile {name:?} is given twice"));
            }
            match built_in.iter_mut().find(|profile| profile.name == *name) {
                Some(profile) => *profile = profile.clone().with(config.clone()),
                None => {
                    let profile = plain.clone().with(config.clone());
                    if profile.selectors.is_empty() {
                        return Err(format!("the profile {name:?} is not built in, so it needs `selectors`"));
                    }
                    profiles.push(profile);
                }
            }
        }
        profiles.append(&mut built_in);
        Ok(Self {
            profiles,
            retention: Retention {
                age: config.retention.0,
                max_count: config.max_retained,
                max_bytes: config.max_retained_bytes,
            },
            node_lost_after: config.node_lost_after.0,
            wait_for_tail: None,
            reads_nodes: true,
            watch_timeout: Duration::ZERO,
            max_hold: None,
            drain_notice: |_, _, _, _| None,
            signs: Sign::built_in()?,
            faults: FaultTable::built_in()?,
            conventions: Convention::built_in()?,
            known_sidecars,
            plain,
        })
    }

    /// These rules, with the configured fault rules added to the built-in ones.
    pub fn with_fault_rules(mut self, configured: &[FaultRule]) -> Result<Self, String> {
        let is_profile = |name: &str| self.profiles.iter().any(|profile| profile.name == name);
        self.faults.add(configured, is_profile)?;
        Ok(self)
    }

    /// `None` for a pod that is not a task.
    pub fn profile_for(&self, pod: &Pod) -> Option<&Profile> {
        self.profiles.iter().find(|profile| profile.matches(pod))
    }

    pub fn profile_named(&self, name: &str) -> Option<&Profile> {
        self.profiles.iter().find(|profile| profile.name == name)
    }

    /// The profile of a pod whose task has the profile `name`. If that is no longer configured, the pod is matched anew.
    pub fn profile_of_task(&self, name: &str, pod: &Pod) -> Option<&Profile> {
        self.profile_named(name).or_else(|| self.profile_for(pod))
    }

    /// Does the same for a task whose pod is gone, of which only the labels are left to match.
    pub fn in_current_profile(&self, task: Arc<Snapshot>) -> Arc<Snapshot> {
        if !task.is_deleted || self.profile_named(&task.profile).is_some() {
            return task;
        }
        match self.profiles.iter().find(|profile| profile.selects(&task.labels())) {
            Some(profile) => Arc::new(task.in_profile(&profile.name)),
            None => task,
        }
    }

    pub(super) fn or_plain<'a>(&'a self, profile: Option<&'a Profile>) -> &'a Profile {
        profile.unwrap_or(&self.plain)
    }

    pub fn roles<'a>(&self, pod: &'a Pod, profile: Option<&Profile>) -> Roles<'a> {
        Roles::assign(pod, self.or_plain(profile), self.conventions_of(pod), &self.known_sidecars)
    }

    pub(super) fn conventions_of(&self, pod: &Pod) -> impl Iterator<Item = &Convention> {
        self.conventions.iter().filter(|convention| convention.matches(pod))
    }

    /// What says that the node is being emptied: `cordon`, or the key of a taint. `None` if nothing does.
    pub fn emptied_by(&self, node: &Node) -> Option<Text> {
        if node.unschedulable {
            return Some("cordon".into());
        }
        self.signs.iter().find_map(|sign| sign.on(node)).map(|taint| taint.key.clone())
    }

    /// The pod annotations that a task is made from.
    pub fn pod_annotations(&self) -> impl Iterator<Item = &str> {
        let copied = self.conventions.iter().flat_map(|it| &it.copy_annotations).map(String::as_str);
        self.profiles.iter().flat_map(Profile::pod_annotations).chain(copied).chain([JOB_INDEX])
    }

    /// The pod labels that a task is made from.
    pub fn pod_labels(&self) -> impl Iterator<Item = &str> {
        self.profiles
            .iter()
            .flat_map(Profile::pod_labels)
            .chain(self.conventions.iter().flat_map(Convention::pod_labels))
            .chain([workload::LABEL])
    }

    /// How long a Job may go without progress before it is stuck: as long as its pods may.
    pub fn job_stuck_after(&self) -> Duration {
        self.or_plain(self.profile_named("job")).stuck_after
    }

    /// Since when the node has reported a fault of a device that the pod uses, if it does.
    pub fn device_failed_since(&self, pod: &Pod, node: &Node) -> Option<jiff::Timestamp> {
        self.faults.device_failed_since(pod, node)
    }

    /// The reasons that fault rules can give.
    pub fn reasons_of_fault_rules(&self) -> impl Iterator<Item = &Reason> {
        self.faults.reasons()
    }

    /// Whether any profile has podherd delete pods unasked.
    pub fn deletes_pods(&self) -> bool {
        self.profiles.iter().any(|profile| profile.fail_stuck_start || profile.cleanup.pods != CleanedPods::None)
    }
}
