//! The Eviction API, and what each of its answers means.

use http::Method;
use serde_json::json;

use super::{Api, ApiError, wire::Kind};
use crate::model::{Meta, Pod};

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
    pub fn of(error: &ApiError) -> Self {
        let refusal = match error {
            ApiError::Refused(refusal) => refusal,
            ApiError::RateLimited { .. } => return Self::Throttled,
            ApiError::Unreachable { .. } | ApiError::Malformed(_) => return Self::Failed,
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

impl Api {
    /// Begins the pod's deletion if its budget allows. Safe to repeat, since it names the UID.
    pub async fn evict(&self, pod: &Meta) -> Result<(), ApiError> {
        self.post_eviction(pod, "").await
    }

    /// Gives the answer that `evict` would, and changes nothing.
    pub async fn rehearse_eviction(&self, pod: &Meta) -> Result<(), ApiError> {
        self.post_eviction(pod, "?dryRun=All").await
    }

    async fn post_eviction(&self, pod: &Meta, query: &str) -> Result<(), ApiError> {
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": pod.namespace, "name": pod.name},
            "deleteOptions": {"preconditions": {"uid": pod.uid}},
        });
        let path = format!("{}/{}/eviction{query}", Pod::path(Some(&pod.namespace)), pod.name);
        self.call(Method::POST, &path, Some(&eviction)).await.map(drop)
    }
}
