//! What the cache doesn't know about a node: its kubelet's heartbeat, and whose volumes are attached.

use jiff::Timestamp;
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{PersistentVolume, PersistentVolumeClaim, Pod},
};
use kube::{Resource, core::params::GetParams};
use serde::de::DeserializeOwned;

use super::{
    Api, ApiError,
    api::{collection_of, unless_absent},
};
use crate::model::{Meta, check_dns_subdomain};

impl Api {
    /// When the node's kubelet last renewed its Lease.
    pub async fn node_heartbeat(&self, node: &str) -> Result<Option<Timestamp>, ApiError> {
        let lease: Option<Lease> = self.read(Some("kube-node-lease"), node).await?;
        Ok(lease.and_then(|lease| Some(lease.spec?.renew_time?.0)))
    }

    /// The pod's CSI volumes, named as in a node's `volumesAttached`.
    pub async fn csi_volumes_of(&self, pod: &Meta) -> Result<Vec<String>, ApiError> {
        let namespace = Some(pod.namespace.as_str());
        let whole: Option<Pod> = self.read(namespace, &pod.name).await?;
        let volumes = whole.and_then(|pod| pod.spec?.volumes).unwrap_or_default();
        let mut names = Vec::new();
        for volume in volumes {
            let ephemeral = volume.ephemeral.map(|_| format!("{}-{}", pod.name, volume.name));
            let Some(claim) = volume.persistent_volume_claim.map(|it| it.claim_name).or(ephemeral) else { continue };
            let claim: Option<PersistentVolumeClaim> = self.read(namespace, &claim).await?;
            let Some(bound) = claim.and_then(|claim| claim.spec?.volume_name) else { continue };
            let bound: Option<PersistentVolume> = self.read(None, &bound).await?;
            let csi = bound.and_then(|volume| volume.spec?.csi);
            names.extend(csi.map(|csi| format!("kubernetes.io/csi/{}^{}", csi.driver, csi.volume_handle)));
        }
        Ok(names)
    }

    async fn read<R>(&self, namespace: Option<&str>, name: &str) -> Result<Option<R>, ApiError>
    where
        R: Resource<DynamicType = ()> + DeserializeOwned,
    {
        // A pod can refer to any text as its claim.
        if check_dns_subdomain(name).is_err() {
            return Ok(None);
        }
        let request = collection_of::<R>(namespace).get(name, &GetParams::default());
        unless_absent(self.execute_json(request).await)
    }
}
