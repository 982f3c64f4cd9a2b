//! Profiles: how to recognise one scheduler's pods, and what to do about them.

use std::{collections::BTreeMap, time::Duration};

use serde::Deserialize;

use super::template::{Placeholder, Sources, Template};
use crate::model::{DrainPolicy, Glob, Pairs, Pod, RestartPolicy, Selector, time::Period};

#[derive(Clone, Debug, Default)]
pub struct Profile {
    pub name: String,
    /// A pod must match one of them.
    pub selectors: Vec<Selector>,
    /// Empty allows any.
    pub restart_policies: Vec<RestartPolicy>,
    /// The first that can be filled gives the key.
    pub keys: Vec<Template>,
    pub main_containers: Vec<Glob>,
    pub main_container_annotation: Option<String>,
    pub never_stop: Vec<Glob>,
    /// Helpers whose work is part of the result. They are never stopped either.
    pub wait_for: Vec<Glob>,
    pub state_from: StateFrom,
    pub attributes: BTreeMap<String, Template>,
    pub oom_with_exit_zero_succeeds: bool,
    pub stuck_after: Duration,
    pub fail_stuck_start: bool,
    pub give_up_terminating_after: Option<Duration>,
    pub cleanup: CleanupPolicy,
    /// The first that matches a task's pod applies.
    pub drain: Vec<DrainRule>,
}

/// How a drain treats some of a profile's tasks, unless its request says otherwise.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DrainRule {
    #[serde(default)]
    pub selector: Selector,
    pub policy: DrainPolicy,
}

/// A profile as YAML gives it: a new one, or changes to the one of that name.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProfileConfig {
    pub name: String,
    selectors: Option<Vec<Selector>>,
    restart_policies: Option<Vec<RestartPolicy>>,
    keys: Option<Vec<Template>>,
    main_containers: Option<Vec<Glob>>,
    main_container_annotation: Option<String>,
    never_stop: Option<Vec<Glob>>,
    wait_for: Option<Vec<Glob>>,
    state_from: Option<StateFrom>,
    attributes: Option<BTreeMap<String, Template>>,
    copy: Option<Copied>,
    oom_with_exit_zero_succeeds: Option<bool>,
    stuck_after: Option<Period>,
    fail_stuck_start: Option<bool>,
    give_up_terminating_after: Option<Period>,
    cleanup: Option<CleanupPolicy>,
    drain: Option<Vec<DrainRule>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StateFrom {
    /// The main containers.
    #[default]
    Container,
    /// Every regular container.
    Pod,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CleanupPolicy {
    pub pods: CleanedPods,
    pub after: Period,
}

impl Default for CleanupPolicy {
    fn default() -> Self {
        Self { pods: CleanedPods::None, after: Period::secs(300) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CleanedPods {
    None,
    /// Those whose task succeeded.
    Completed,
    All,
}

/// Labels and annotations that become attributes of the same name.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Copied {
    node_labels: Vec<String>,
    node_annotations: Vec<String>,
    pod_labels: Vec<String>,
    pod_annotations: Vec<String>,
}

impl Copied {
    /// The pod's come last, so that they win.
    pub(super) fn into_attributes(self) -> impl Iterator<Item = (String, Template)> {
        let each = |names: Vec<String>, source: fn(String) -> Placeholder| {
            names.into_iter().map(move |name| (name.clone(), Template::of(source(name))))
        };
        each(self.node_labels, Placeholder::NodeLabel)
            .chain(each(self.node_annotations, Placeholder::NodeAnnotation))
            .chain(each(self.pod_labels, Placeholder::Label))
            .chain(each(self.pod_annotations, Placeholder::Annotation))
    }
}

impl Profile {
    pub fn matches(&self, pod: &Pod) -> bool {
        (self.restart_policies.is_empty() || self.restart_policies.contains(&pod.restart_policy))
            && self.selects(&pod.meta.labels)
    }

    pub(super) fn selects(&self, labels: &Pairs) -> bool {
        self.selectors.iter().any(|selector| selector.matches(labels))
    }

    pub fn drain_policy(&self, pod: &Pod) -> Option<DrainPolicy> {
        self.drain.iter().find(|rule| rule.selector.matches(&pod.meta.labels)).map(|rule| rule.policy)
    }

    /// The pod's name where no template can be filled.
    pub fn key(&self, cluster: &str, pod: &Pod) -> String {
        let sources = Sources { cluster, pod, node: None, service: None };
        self.keys.iter().find_map(|key| key.render(sources).ok()).unwrap_or_else(|| pod.meta.name.to_string())
    }

    pub(super) fn pod_annotations(&self) -> impl Iterator<Item = &str> {
        let templates = self.keys.iter().chain(self.attributes.values());
        templates.flat_map(Template::pod_annotations).chain(self.main_container_annotation.as_deref())
    }

    pub(super) fn pod_labels(&self) -> impl Iterator<Item = &str> {
        let selectors = self.selectors.iter().chain(self.drain.iter().map(|rule| &rule.selector));
        let templates = self.keys.iter().chain(self.attributes.values());
        selectors.flat_map(Selector::keys).chain(templates.flat_map(Template::pod_labels))
    }

    /// Takes over what `config` sets. Attributes add up; everything else is replaced.
    pub(super) fn with(mut self, config: ProfileConfig) -> Self {
        self.attributes.extend(config.copy.unwrap_or_default().into_attributes());
        self.attributes.extend(config.attributes.unwrap_or_default());
        Self {
            name: config.name,
            selectors: config.selectors.unwrap_or(self.selectors),
            restart_policies: config.restart_policies.unwrap_or(self.restart_policies),
            keys: config.keys.unwrap_or(self.keys),
            main_containers: config.main_containers.unwrap_or(self.main_containers),
            main_container_annotation: config.main_container_annotation.or(self.main_container_annotation),
            never_stop: config.never_stop.unwrap_or(self.never_stop),
            wait_for: config.wait_for.unwrap_or(self.wait_for),
            state_from: config.state_from.unwrap_or(self.state_from),
            attributes: self.attributes,
            oom_with_exit_zero_succeeds: config.oom_with_exit_zero_succeeds.unwrap_or(self.oom_with_exit_zero_succeeds),
            stuck_after: config.stuck_after.map_or(self.stuck_after, |period| period.0),
            fail_stuck_start: config.fail_stuck_start.unwrap_or(self.fail_stuck_start),
            give_up_terminating_after: config
                .give_up_terminating_after
                .map(|period| period.0)
                .or(self.give_up_terminating_after),
            cleanup: config.cleanup.unwrap_or(self.cleanup),
            drain: config.drain.unwrap_or(self.drain),
        }
    }
}
