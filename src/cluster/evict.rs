//! The Eviction API.

use kube::core::{params::PostParams, subresource::EvictParams};

use super::{Api, ApiError, api::collection, pods::only_this};
use crate::model::{Meta, Pod};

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
