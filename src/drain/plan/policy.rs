//! How long a drain waits for each pod's work.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{
    input::{NodeView, PodOnNode},
    wait::Wait,
};
use crate::model::{DrainPolicy, Selector, Text, time};

/// A request's policy for one kind of work.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkPolicy {
    pub selector: Selector,
    /// Empty matches any pod, also one that is no task.
    pub profile: Text,
    pub policy: DrainPolicy,
}

impl WorkPolicy {
    fn matches(&self, subject: &PodOnNode) -> bool {
        (self.profile.is_empty() || self.profile == subject.profile) && self.selector.matches(&subject.pod.meta.labels)
    }
}

/// As the command line writes it, such as `spark-role=executor:evict` or `profile:kyuubi:1h`.
impl fmt::Display for WorkPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.profile.is_empty() {
            write!(f, "profile:{}:", self.profile)?;
        }
        if !self.selector.0.is_empty() {
            write!(f, "{}:", self.selector)?;
        }
        f.write_str(&String::from(self.policy))
    }
}

/// The first of the request's policies that matches the pod.
pub fn requested<'a>(subject: &PodOnNode, view: &'a NodeView) -> Option<&'a WorkPolicy> {
    view.record.options.policies.iter().find(|policy| policy.matches(subject))
}

/// Adds to a wait for the pod's work when that ends, and by whose rule. `None` if it has ended.
///
/// The request's policies come first, then its `wait_for_tasks`, then the task's profile.
pub fn bounded(mut wait: Wait, subject: &PodOnNode, view: &NodeView) -> Option<Wait> {
    let (limit, source) = if let Some(requested) = requested(subject, view) {
        let DrainPolicy::WaitAtMost(limit) = requested.policy else {
            wait.message += &format!("; the policy {requested} waits for its end");
            return Some(wait);
        };
        (limit, format!("the policy {requested}"))
    } else if let Some(limit) = view.record.options.wait_for_tasks {
        (limit, "wait_for_tasks".into())
    } else if let Some(DrainPolicy::WaitAtMost(limit)) = subject.profile_policy {
        (limit, format!("the wait that the profile {} allows", subject.profile))
    } else {
        wait.message += "; wait_for_tasks would bound the wait";
        return Some(wait);
    };
    let until = time::after(view.record.started, limit.0);
    if until <= view.now {
        return None;
    }
    wait.message += &format!("; {source} ends at {until:.0}");
    Some(wait.until(until))
}
