//! A named wait.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::Text;

/// The message holds nothing that changes by itself, such as a countdown: a changed one is told again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub reason: Text,
    pub message: String,
    /// When the plan changes, even if nothing else does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
    /// Another replica could not work this out from its own cache.
    #[serde(skip)]
    pub is_private: bool,
}

impl Hold {
    /// A pod that is shutting down, within its grace period.
    pub const TERMINATING: &str = "Terminating";
    pub const QUEUED: &str = "Queued";
    pub const CACHE_STALE: &str = "CacheStale";

    pub fn new(reason: &str, message: impl Into<String>) -> Self {
        Self { reason: reason.into(), message: message.into(), until: None, is_private: false }
    }

    pub fn until(self, until: impl Into<Option<Timestamp>>) -> Self {
        Self { until: until.into(), ..self }
    }

    pub fn private(self) -> Self {
        Self { is_private: true, ..self }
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
