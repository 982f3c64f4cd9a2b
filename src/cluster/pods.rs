//! Changing one pod. Every write names the UID, so that it can't hit a successor of the same name.

use std::time::Duration;

use kube::core::params::{DeleteParams, Preconditions};
use serde_json::{Map, Value, json};

use super::{Api, ApiError, api::collection, wire::Kind};
use crate::model::{Meta, Pod};

impl Api {
    /// Sets annotations on a pod or a Job, or removes those given as `None`. 409 if it has changed since it was read.
    pub async fn annotate<K: Kind>(
        &self,
        object: &Meta,
        annotations: &[(&str, Option<impl serde::Serialize>)],
    ) -> Result<K, ApiError> {
        let annotations: Map<String, Value> =
            annotations.iter().map(|(key, value)| ((*key).into(), json!(value))).collect();
        let patch =
            json!({"metadata": {"uid": object.uid, "resourceVersion": object.version.0, "annotations": annotations}});
        self.patch(&object.namespace, &object.name, &patch).await
    }

    /// Begins the pod's deletion. 404 if it is gone, 409 if another pod has its name.
    pub async fn delete_pod(&self, pod: &Meta, grace_period: Option<Duration>) -> Result<(), ApiError> {
        let options = DeleteParams { grace_period_seconds: grace_period.map(grace_seconds), ..only_this(pod) };
        self.delete(pod, &options).await
    }

    /// As `delete_pod`, but 409 also if the pod has changed since `pod` was read.
    pub async fn delete_unchanged_pod(&self, pod: &Meta) -> Result<(), ApiError> {
        let unchanged =
            Preconditions { uid: Some(pod.uid.to_string()), resource_version: Some(pod.version.0.to_string()) };
        self.delete(pod, &DeleteParams::default().preconditions(unchanged)).await
    }

    async fn delete(&self, pod: &Meta, options: &DeleteParams) -> Result<(), ApiError> {
        self.execute(collection::<Pod>(&pod.namespace).delete(&pod.name, options)).await.map(drop)
    }
}

/// Options that make a deletion or an eviction fail if another pod has taken this one's name.
pub(super) fn only_this(pod: &Meta) -> DeleteParams {
    DeleteParams::default().preconditions(Preconditions { uid: Some(pod.uid.to_string()), resource_version: None })
}

/// Rounds up to whole seconds, since zero would be a force delete.
fn grace_seconds(grace_period: Duration) -> u32 {
    grace_period.as_nanos().div_ceil(1_000_000_000).try_into().unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_grace_period_of_zero_forces() {
        let periods = [Duration::ZERO, Duration::from_nanos(1), Duration::from_secs(2), Duration::from_secs(1 << 32)];
        assert_eq!(periods.map(grace_seconds), [0, 1, 2, u32::MAX]);
    }
}
