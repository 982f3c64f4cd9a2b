//! The answers to requests that end a pod or reach into one, reduced to what a decision reads.

use http::StatusCode;

/// Why a request to end a pod did not succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// The pod's disruption budget allows no eviction, or its status is out of date.
    Budget,
    SeveralBudgets,
    /// By the API server or by podherd's own limit.
    Throttled,
    NamespaceTerminating,
    /// By an admission webhook or policy.
    Denied,
    Forbidden,
    Gone,
    /// Another pod has its name.
    Replaced,
    /// Another write came first.
    Conflict,
    /// The request may or may not have taken effect.
    Failed,
}

impl Obstacle {
    /// Only these are ever grounds to force.
    pub fn is_budget(self) -> bool {
        matches!(self, Self::Budget | Self::SeveralBudgets)
    }
}

/// What came back from inside a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Http(StatusCode),
    NothingListens,
    Exited(i32),
    NoSuchCommand,
    /// The connection ended with no answer. The request may have arrived.
    Dropped,
    TimedOut,
}
