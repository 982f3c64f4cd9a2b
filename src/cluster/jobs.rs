//! Changing one Job.

use kube::core::params::{DeleteParams, PropagationPolicy};

use super::{Api, ApiError, api::collection, pods::only_this};
use crate::model::{Job, Meta};

impl Api {
    /// Begins the deletion of the Job and its pods. The Job stays until they are gone, and creates no more.
    /// 404 if it is gone, 409 if another Job has its name.
    pub async fn delete_job(&self, job: &Meta) -> Result<(), ApiError> {
        // By default a Job's pods would be orphaned, and run on.
        let options = DeleteParams { propagation_policy: Some(PropagationPolicy::Foreground), ..only_this(job) };
        self.execute(collection::<Job>(&job.namespace).delete(&job.name, &options)).await.map(drop)
    }
}
