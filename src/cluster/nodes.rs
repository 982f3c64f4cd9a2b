//! What the cache doesn't know about a node: its kubelet's heartbeat, and whose volumes are attached.

use http::Method;
use jiff::Timestamp;
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{PersistentVolume, PersistentVolumeClaim, Pod},
};
use serde::de::DeserializeOwned;

use super::{Api, ApiError, api::unless_absent};
use crate::model::{Meta, check_dns_subdomain};

impl Api {
    /// When the node's kubelet last renewed its Lease.
    pub async fn node_heartbeat(&self, node: &str) -> Result<Option<Timestamp>, ApiError> {
        let lease: Option<Lease> =
            self.read("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases", node).await?;
        Ok(lease.and_then(|lease| Some(lease.spec?.renew_time?.0)))
    }

    /// The pod's CSI volumes, named as in a node's `volumesAttached`.
    pub async fn csi_volumes_of(&self, pod: &Meta) -> Result<Vec<String>, ApiError> {
        let namespace = format!("/api/v1/namespaces/{}", pod.namespace);
        let whole: Option<Pod> = self.read(&format!("{namespace}/pods"), &pod.name).await?;
        let volumes = whole.and_then(|pod| pod.spec?.volumes).unwrap_or_default();
        let mut names = Vec::new();
        for volume in volumes {
            let ephemeral = volume.ephemeral.map(|_| format!("{}-{}", pod.name, volume.name));
            let Some(claim) = volume.persistent_volume_claim.map(|it| it.claim_name).or(ephemeral) else { continue };
            let claim: Option<PersistentVolumeClaim> =
                self.read(&format!("{namespace}/persistentvolumeclaims"), &claim).await?;
            let Some(bound) = claim.and_then(|claim| claim.spec?.volume_name) else { continue };
            let bound: Option<PersistentVolume> = self.read("/api/v1/persistentvolumes", &bound).await?;
            let csi = bound.and_then(|volume| volume.spec?.csi);
            names.extend(csi.map(|csi| format!("kubernetes.io/csi/{}^{}", csi.driver, csi.volume_handle)));
        }
        Ok(names)
    }

    async fn read<T: DeserializeOwned>(&self, collection: &str, name: &str) -> Result<Option<T>, ApiError> {
        // A pod can refer to any text as its claim.
        if check_dns_subdomain(name).is_err() {
            return Ok(None);
        }
        unless_absent(self.call_json(Method::GET, &format!("{collection}/{name}"), None::<&()>).await)
    }
}
