//! Everything configurable that task decisions depend on.

use std::{collections::HashSet, time::Duration};

use serde::Deserialize;

use super::{
    Profile, ProfileConfig, Roles,
    profile::{CleanedPods, Copied},
};
use crate::model::{ContainerPattern, Pod, check_dns_label, time::Period};

/// The `tasks` section of the configuration.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TaskConfig {
    pub retention: Period,
    pub max_retained: usize,
    pub stuck_after: Period,
    pub node_lost_after: Period,
    pub copy: Copied,
}

impl Default for TaskConfig {
    fn default() -> Self {
        Self {
            retention: Period::secs(24 * 3600),
            max_retained: 50_000,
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
    pub(super) retention: Duration,
    pub(super) max_retained: usize,
    pub(super) node_lost_after: Duration,
    known_sidecars: Vec<ContainerPattern>,
    /// For a pod that is not a task, or a stored task whose profile is no longer configured.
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

        let (mut profiles, mut names) = (Vec::new(), HashSet::new());
        for config in configured {
            let name = &config.name;
            check_dns_label(name).map_err(|problem| format!("profile name: {problem}"))?;
            if !names.insert(name) {
                return Err(format!("the profile {name:?} is given twice"));
            }
            match built_in.iter_mut().find(|profile| profile.name == *name) {
                Some(profile) => *profile = profile.clone().with(config.clone()),
                None => {
                    if profiles.push_mut(plain.clone().with(config.clone())).selectors.is_empty() {
                        return Err(format!("the profile {name:?} is not built in, so it needs `selectors`"));
                    }
                }
            }
        }
        profiles.append(&mut built_in);
        Ok(Self {
            profiles,
            retention: config.retention.0,
            max_retained: config.max_retained,
            node_lost_after: config.node_lost_after.0,
            known_sidecars,
            plain,
        })
    }

    /// `None` for a pod that is not a task.
    pub fn profile_for(&self, pod: &Pod) -> Option<&Profile> {
        self.profiles.iter().find(|profile| profile.matches(pod))
    }

    pub fn profile_named(&self, name: &str) -> Option<&Profile> {
        self.profiles.iter().find(|profile| profile.name == name)
    }

    pub(super) fn or_plain<'a>(&'a self, profile: Option<&'a Profile>) -> &'a Profile {
        profile.unwrap_or(&self.plain)
    }

    pub fn roles<'a>(&self, pod: &'a Pod, profile: Option<&Profile>) -> Roles<'a> {
        Roles::assign(pod, self.or_plain(profile), &self.known_sidecars)
    }

    /// The pod annotations that some profile reads.
    pub fn pod_annotations(&self) -> impl Iterator<Item = &str> {
        self.profiles.iter().flat_map(Profile::pod_annotations)
    }

    /// Whether any profile has podherd delete pods unasked.
    pub fn has_chores(&self) -> bool {
        self.profiles.iter().any(|profile| profile.fail_stuck_start || profile.cleanup.pods != CleanedPods::None)
    }
}
