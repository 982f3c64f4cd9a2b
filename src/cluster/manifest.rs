//! Reading a pod together with the parts of it that the cache never holds.

use kube::core::params::GetParams;

use super::{
    Api, ApiError,
    api::{collection, unless_absent},
};
use crate::model::{Manifest, Pod};

impl Api {
    /// The pod as it is now, bypassing the cache.
    pub async fn get_with_manifest(&self, namespace: &str, name: &str) -> Result<Option<(Pod, Manifest)>, ApiError> {
        let request = collection::<Pod>(namespace).get(name, &GetParams::default());
        let Some(body) = unless_absent(self.execute(request).await)? else { return Ok(None) };
        // serde's own error would quote the value.
        let manifest = serde_json::from_slice(&body).map_err(|_| ApiError::Malformed("an unreadable pod".into()))?;
        Ok(Some((self.decode(&body)?, manifest)))
    }
}
