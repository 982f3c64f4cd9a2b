//! Why a pod or its node keeps a drain waiting.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use strum::{AsRefStr, Display, EnumString};

use crate::model::Text;

/// docs/drain.md and docs/reference.md explain each of these.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, AsRefStr, Display, EnumString)]
#[serde(from = "Text", into = "Text")]
pub enum WaitReason {
    // The pod's task.
    RunningTask,
    RunningHelper,
    StoppingSidecars,
    SidecarNotStopped,
    Finishing,
    Policy,

    // The pod may not be evicted, or not yet.
    Unmanaged,
    LocalData,
    DoNotDisrupt,
    WaitCompleted,
    NotSafeToEvict,
    SystemCritical,
    ServesMounts,
    KeepsReturning,

    // Its eviction is refused.
    DisruptionBudget,
    SeveralBudgets,
    AdmissionDenied,
    Throttled,
    Forbidden,
    EvictionFailed,
    NamespaceTerminating,

    // Its deletion has begun.
    Terminating,
    Finalizer,
    NodeUnreachable,
    StuckTerminating,

    // The node's own.
    Queued,
    VolumesAttached,
    Unconfirmed,
    CacheStale,
    ApiServer,
    Lease,

    // A roll's.
    MaxUnavailable,
    AwaitingResume,
    AwaitingReplacement,
    Canary,
    Paused,
    NodeUnhealthy,
    ReplacementsNotReady,
    Unschedulable,

    /// A word that a newer podherd has put in the node's record.
    #[strum(default, transparent)]
    Other(Text),
}

impl WaitReason {
    pub fn is_budget(&self) -> bool {
        matches!(self, Self::DisruptionBudget | Self::SeveralBudgets)
    }
}

impl From<WaitReason> for Text {
    fn from(reason: WaitReason) -> Self {
        reason.as_ref().into()
    }
}

impl From<Text> for WaitReason {
    fn from(text: Text) -> Self {
        text.parse().unwrap_or(Self::Other(text))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub reason: WaitReason,
    /// It has nothing that changes by itself, such as a countdown, since a changed message is sent again.
    pub message: String,
    /// When the plan changes, even if nothing else does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
    /// Only the leader knows of it: a follower could not work it out from its own cache.
    #[serde(skip)]
    pub is_leader_only: bool,
}

impl Wait {
    pub fn new(reason: WaitReason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), until: None, is_leader_only: false }
    }

    pub fn until(self, until: impl Into<Option<Timestamp>>) -> Self {
        Self { until: until.into(), ..self }
    }

    pub fn leader_only(self) -> Self {
        Self { is_leader_only: true, ..self }
    }
}

/// The first few of `items`, and how many more there are.
pub fn some_of(items: impl IntoIterator<Item = impl ToString>) -> String {
    const SHOWN: usize = 8;
    let mut items = items.into_iter();
    let shown = Vec::from_iter(items.by_ref().take(SHOWN).map(|item| item.to_string())).join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
