//! The condition and the taint on a failing node.
//!
//! The condition holds all that has to outlast a replica: since when the node is failing, when that was last confirmed,
//! and how its tasks fail. The taint only follows from it.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::sign::{Sign, Symptom};
use crate::{
    api::{Fault, Task},
    model::{Node, time},
    work::transitions,
};

const CONDITION: &str = "TasksFailing";
const TAINT: &str = "podherd.dev/tasks-failing";
/// The `fault_rule` of a failure that is blamed on its node.
const RULE: &str = "node-failing";

/// A quarantine lasts as long as the node had been failing when it began, within these bounds.
const SHORTEST_QUARANTINE: Duration = Duration::from_secs(10 * 60);
const LONGEST_QUARANTINE: Duration = Duration::from_secs(60 * 60);
/// How long after that the condition stays, if no tasks come to settle the matter.
const PROBATION: Duration = Duration::from_secs(20 * 60);

/// How a node's tasks fail. It is the condition's reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    ExitCode(i32),
    CannotStart,
    OutOfMemory,
    ContainersFail,
    Various,
}

impl Pattern {
    /// The narrowest that fits three quarters of the symptoms. The rest may be failures that would happen anywhere.
    pub(super) fn of(symptoms: &[Symptom]) -> Self {
        let exit_codes = symptoms.iter().filter_map(|symptom| match symptom {
            Symptom::Exit(code) => Some(Self::ExitCode(*code)),
            _ => None,
        });
        let fits_most =
            |it: &Self| 4 * symptoms.iter().filter(|symptom| it.fits(**symptom)).count() >= 3 * symptoms.len();
        let mut candidates = exit_codes.chain([Self::CannotStart, Self::OutOfMemory, Self::ContainersFail]);
        candidates.find(fits_most).unwrap_or(Self::Various)
    }

    fn fits(self, symptom: Symptom) -> bool {
        match self {
            Self::ExitCode(code) => symptom == Symptom::Exit(code),
            Self::CannotStart => symptom.is_about_the_start(),
            Self::OutOfMemory => symptom == Symptom::OutOfMemory,
            Self::ContainersFail => matches!(symptom, Symptom::Exit(_) | Symptom::Other),
            Self::Various => symptom != Symptom::OutOfMemory,
        }
    }

    pub fn reason(self) -> String {
        match self {
            Self::ExitCode(code) => format!("ExitCode{code}"),
            Self::CannotStart => "CannotStart".into(),
            Self::OutOfMemory => "OutOfMemory".into(),
            Self::ContainersFail => "ContainersFail".into(),
            Self::Various => "VariousFailures".into(),
        }
    }

    fn from_reason(reason: &str) -> Self {
        let exit_code = reason.strip_prefix("ExitCode").and_then(|code| code.parse().ok()).map(Self::ExitCode);
        let mut candidates = exit_code.into_iter().chain([Self::CannotStart, Self::OutOfMemory, Self::ContainersFail]);
        candidates.find(|pattern| pattern.reason() == reason).unwrap_or(Self::Various)
    }

    pub(super) fn describe(self) -> String {
        match self {
            Self::ExitCode(code) => format!("failed with exit code {code}"),
            Self::CannotStart => "could not start".into(),
            Self::OutOfMemory => "ran out of memory".into(),
            Self::ContainersFail => "failed".into(),
            Self::Various => "failed or could not start".into(),
        }
    }
}

/// The condition, while it is true.
#[derive(Clone, Debug, PartialEq)]
pub struct Failing {
    pub pattern: Pattern,
    pub message: String,
    pub since: Timestamp,
    /// When there was last enough new evidence. A quarantine begins then.
    pub confirmed: Timestamp,
}

impl Failing {
    pub fn on(node: &Node) -> Option<Self> {
        let condition = node.condition(CONDITION).filter(|condition| condition.status == Some(true))?;
        let since = condition.since.or(condition.heartbeat).unwrap_or_default();
        Some(Self {
            pattern: Pattern::from_reason(&condition.reason),
            message: condition.message.to_string(),
            since,
            confirmed: condition.heartbeat.unwrap_or(since),
        })
    }

    /// When the node is given tasks again, which alone can show whether it has recovered.
    pub fn quarantine_end(&self) -> Timestamp {
        let length = time::between(self.since, self.confirmed).clamp(SHORTEST_QUARANTINE, LONGEST_QUARANTINE);
        time::after(self.confirmed, length)
    }

    /// Also one that lies far in the future has lapsed, or a clock that was wrong could hold a node for years.
    pub(super) fn has_lapsed(&self, now: Timestamp) -> bool {
        time::after(self.quarantine_end(), PROBATION) <= now || time::after(now, SHORTEST_QUARANTINE) < self.confirmed
    }
}

/// When the node's condition was last cleared. What was placed there before is no evidence any more.
pub(super) fn cleared_at(node: &Node) -> Option<Timestamp> {
    node.condition(CONDITION).filter(|condition| condition.status == Some(false))?.since
}

pub fn is_quarantined(node: &Node) -> bool {
    node.has_taint(TAINT)
}

pub fn has_marks(node: &Node) -> bool {
    is_quarantined(node) || node.condition(CONDITION).is_some_and(|condition| condition.status == Some(true))
}

/// Makes a new verdict the infrastructure's fault, if the task failed as others do on its failing node.
///
/// It reads only the node's condition, so every replica blames alike.
pub fn reblame(task: &mut Task, node: Option<&Node>) {
    let Some(failing) = node.and_then(Failing::on) else { return };
    let Some(ended) = transitions::entered(&task.history, task.state()) else { return };
    let fits = matches!(Sign::of(task), Sign::Against(symptom) if failing.pattern.fits(symptom));
    if fits && failing.since <= ended && !failing.has_lapsed(ended) && task.fault() != Fault::Infrastructure {
        task.set_fault(Fault::Infrastructure);
        task.retryable = true;
        task.fault_rule = RULE.into();
        task.message = format!("its node is failing other tasks in the same way ({CONDITION}); {}", task.message);
    }
}

/// Why the condition is cleared. It is the reason that the condition is left with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
pub enum Clearing {
    TasksSucceed,
    FailingElsewhere,
    NoNewFailures,
    Resumed,
    SwitchedOff,
}

impl Clearing {
    pub fn message(self) -> &'static str {
        match self {
            Self::TasksSucceed => "Tasks succeed on it again.",
            Self::FailingElsewhere => "The same work now fails on most other nodes too.",
            Self::NoNewFailures => "Too few new tasks have failed on it to confirm that it is bad.",
            Self::Resumed => "It was resumed.",
            Self::SwitchedOff => "podherd no longer marks nodes.",
        }
    }
}

/// One change to a node's marks.
#[derive(Clone, Debug, PartialEq)]
pub enum NodeWrite {
    Mark(Failing),
    Clear(Clearing),
    Taint { until: Timestamp },
    Untaint,
}

impl NodeWrite {
    /// The patch for this version of the node, and no other. One with a `status` is a strategic merge patch for that.
    pub fn patch(&self, node: &Node, now: Timestamp) -> Value {
        let mut patch = json!({"metadata": {"uid": node.meta.uid, "resourceVersion": node.meta.version.0}});
        let condition = |status: &str, reason: &str, message: &str, since: Timestamp, heartbeat: Timestamp| {
            json!({"conditions": [{
                "type": CONDITION, "status": status, "reason": reason, "message": message,
                "lastTransitionTime": format!("{since:.0}"), "lastHeartbeatTime": format!("{heartbeat:.0}"),
            }]})
        };
        match self {
            Self::Mark(Failing { pattern, message, since, confirmed }) => {
                patch["status"] = condition("True", &pattern.reason(), message, *since, *confirmed);
            }
            Self::Clear(why) => patch["status"] = condition("False", why.into(), why.message(), now, now),
            Self::Taint { .. } => patch["spec"] = json!({"taints": node.taints_with(TAINT, Some("NoSchedule"))}),
            Self::Untaint => patch["spec"] = json!({"taints": node.taints_with(TAINT, None)}),
        }
        patch
    }
}
