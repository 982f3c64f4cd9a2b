//! The Eviction API, and what each of its answers means.

use kube::core::{params::PostParams, subresource::EvictParams};

use super::{Api, ApiError, api::collection, pods::only_this};
use crate::model::{Meta, Obstacle, Pod};

impl Obstacle {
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
}

impl Api {
    /// Begins the pod's deletion if its budget allows. Safe to repeat, since it names the UID.
    pub async fn evict(&self, pod: &Meta) -> Result<(), ApiError> {
        self.post_eviction(pod, PostParams::default()).await
    }

    /// Gives the answer that `evict` would, and changes nothing.
    pub async fn dry_run_eviction(&self, pod: &Meta) -> Result<(), ApiError> {
        self.post_eviction(pod, PostParams { dry_run: true, ..PostParams::default() }).await
    }

    async fn post_eviction(&self, pod: &Meta, post_options: PostParams) -> Result<(), ApiError> {
        let options = EvictParams { delete_options: Some(only_this(pod)), post_options };
        self.execute(collection::<Pod>(&pod.namespace).evict(&pod.name, &options)).await.map(drop)
    }
}
