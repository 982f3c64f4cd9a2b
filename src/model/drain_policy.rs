//! How long a drain lets one kind of work go on.

use serde::{Deserialize, Serialize};

use super::time::Period;
use crate::api;

/// Written `wait`, `evict`, or a duration such as `1h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum DrainPolicy {
    Wait,
    /// From the drain's start. Zero evicts at once.
    WaitAtMost(Period),
}

impl DrainPolicy {
    /// As a request has it.
    pub fn for_work(self, label_selector: &str, profile: &str) -> api::WorkPolicy {
        let wait_at_most = match self {
            Self::Wait => None,
            Self::WaitAtMost(period) => Some(api::duration(period.0)),
        };
        api::WorkPolicy { label_selector: label_selector.into(), profile: profile.into(), wait_at_most }
    }
}

impl TryFrom<String> for DrainPolicy {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.as_str() {
            "wait" => Ok(Self::Wait),
            "evict" => Ok(Self::WaitAtMost(Period::secs(0))),
            _ => Period::try_from(text.clone())
                .map(Self::WaitAtMost)
                .map_err(|_| format!("a policy is wait, evict or a duration such as 1h, not {text:?}")),
        }
    }
}

impl From<DrainPolicy> for String {
    fn from(policy: DrainPolicy) -> Self {
        match policy {
            DrainPolicy::Wait => "wait".into(),
            DrainPolicy::WaitAtMost(period) if period.0.is_zero() => "evict".into(),
            DrainPolicy::WaitAtMost(period) => period.into(),
        }
    }
}
