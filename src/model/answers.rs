//! The answers to requests that end a pod or reach into one, reduced to what a decision reads.

use http::StatusCode;

use super::ApiError;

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
    /// What a failed eviction or deletion means.
    pub fn of(error: &ApiError) -> Self {
        let refusal = match error {
            ApiError::Refused(refusal) => refusal,
            ApiError::RateLimited { .. } => return Self::Throttled,
            ApiError::Unreachable { .. } | ApiError::Malformed(_) | ApiError::SwitchedOff(_) => return Self::Failed,
        };
        let says = |text: &str| refusal.message.contains(text);
        let has_cause = |cause: &str| refusal.causes.iter().any(|(reason, _)| reason == cause);
        match refusal.code {
            // A webhook chooses its own code and causes, and some imitate a budget.
            _ if says("admission webhook") && says("denied the request") => Self::Denied,
            _ if says("ValidatingAdmissionPolicy") && says("denied request") => Self::Denied,
            429 if has_cause("DisruptionBudget") => Self::Budget,
            429 => Self::Throttled,
            403 if has_cause("NamespaceTerminating") => Self::NamespaceTerminating,
            401 | 403 => Self::Forbidden,
            404 => Self::Gone,
            409 if says("UID in") => Self::Replaced,
            409 => Self::Conflict,
            500 if says("more than one PodDisruptionBudget") => Self::SeveralBudgets,
            _ => Self::Failed,
        }
    }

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
