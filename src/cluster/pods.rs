//! Changing one pod. Every write names the UID, so that it can't hit a successor of the same name.

use std::time::Duration;

use http::Method;
use serde_json::{Map, Value, json};

use super::{Api, ApiError, wire::Kind};
use crate::model::{Meta, Pod};

impl Api {
    /// Sets annotations, or removes those given as `None`. 409 if the pod has changed since `pod` was read.
    pub async fn annotate_pod(
        &self,
        pod: &Meta,
        annotations: &[(&str, Option<impl serde::Serialize>)],
    ) -> Result<Pod, ApiError> {
        let annotations: Map<String, Value> =
            annotations.iter().map(|(key, value)| ((*key).into(), json!(value))).collect();
        let patch = json!({"metadata": {"uid": pod.uid, "resourceVersion": pod.version.0, "annotations": annotations}});
        self.patch(&pod.namespace, &pod.name, &patch).await
    }

    /// Begins the pod's deletion. 404 if it is gone, 409 if another pod has its name.
    pub async fn delete_pod(&self, pod: &Meta, grace_period: Option<Duration>) -> Result<(), ApiError> {
        self.delete(pod, grace_period, json!({"uid": pod.uid})).await
    }

    /// As `delete_pod`, but 409 also if the pod has changed since `pod` was read.
    pub async fn delete_unchanged_pod(&self, pod: &Meta) -> Result<(), ApiError> {
        self.delete(pod, None, json!({"uid": pod.uid, "resourceVersion": pod.version.0})).await
    }

    async fn delete(&self, pod: &Meta, grace_period: Option<Duration>, preconditions: Value) -> Result<(), ApiError> {
        // Rounded up, since zero would be a force delete.
        let seconds = grace_period.map(|grace| grace.as_secs().saturating_add((grace.subsec_nanos() > 0).into()));
        let options = json!({"kind": "DeleteOptions", "apiVersion": "v1", "gracePeriodSeconds": seconds, "preconditions": preconditions});
        let path = format!("{}/{}", Pod::path(Some(&pod.namespace)), pod.name);
        self.call(Method::DELETE, &path, Some(&options)).await.map(drop)
    }
}
