//! Reading what the cache never holds: a pod's whole manifest, a node's heartbeat and volumes, a container's log.

use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{self, PersistentVolume, PersistentVolumeClaim},
};
use kube::{
    Resource,
    client::Body,
    core::{params::GetParams, subresource::LogParams},
};
use serde::de::DeserializeOwned;

use super::{
    Api, ApiError, Refusal,
    api_server::{REQUEST_TIMEOUT, collection, collection_of, unless_absent},
    wire::Format,
};
use crate::model::{Manifest, Meta, Pod, check_dns_subdomain};

impl Api {
    /// The pod as it is now, bypassing the cache.
    pub async fn get_with_manifest(&self, namespace: &str, name: &str) -> Result<Option<(Pod, Manifest)>, ApiError> {
        let request = collection::<Pod>(namespace).get(name, &GetParams::default());
        let Some(body) = unless_absent(self.execute(request).await)? else { return Ok(None) };
        // serde's own error would quote the value.
        let manifest = serde_json::from_slice(&body).map_err(|_| ApiError::Malformed("an unreadable pod".into()))?;
        Ok(Some((self.decode(&body)?, manifest)))
    }

    /// When the node's kubelet last renewed its Lease.
    pub async fn node_heartbeat(&self, node: &str) -> Result<Option<Timestamp>, ApiError> {
        let lease: Option<Lease> = self.read(Some("kube-node-lease"), node).await?;
        Ok(lease.and_then(|lease| Some(lease.spec?.renew_time?.0)))
    }

    /// The pod's CSI volumes, named as in a node's `volumesAttached`.
    pub async fn csi_volumes_of(&self, pod: &Meta) -> Result<Vec<String>, ApiError> {
        let namespace = Some(pod.namespace.as_str());
        let whole: Option<v1::Pod> = self.read(namespace, &pod.name).await?;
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

/// Where a container or its log file has been removed, the kubelet answers 200, with an error that begins so as the log.
const REMOVED_CONTAINER: [&[u8]; 3] = [
    b"unable to retrieve container logs for ",
    b"failed to try resolving symlinks in path ",
    b"failed to open log file ",
];

pub struct LogOptions<'a> {
    pub container: &'a str,
    /// `None` for all.
    pub tail_lines: Option<i64>,
    pub follow: bool,
    /// The run before the container's last restart.
    pub previous: bool,
}

/// A log, as its bytes arrive.
pub struct LogStream {
    api: Api,
    body: Body,
    silence: Duration,
    has_begun: bool,
}

impl Api {
    /// Opens the log of whichever pod has this name now. 404 if none has, 400 if the container has no log.
    pub async fn open_log(&self, namespace: &str, pod: &str, options: &LogOptions<'_>) -> Result<LogStream, ApiError> {
        let LogOptions { container, tail_lines, follow, previous } = *options;
        let params =
            LogParams { container: Some(container.into()), tail_lines, follow, previous, ..LogParams::default() };
        let request = collection::<Pod>(namespace).logs(pod, &params).map_err(|error| self.unreachable(&error))?;
        self.admit().await?;
        let body = self.send(request, Format::Json, REQUEST_TIMEOUT).await?.into_body();
        let silence = if follow { Duration::MAX } else { REQUEST_TIMEOUT };
        Ok(LogStream { api: self.clone(), body, silence, has_begun: false })
    }
}

impl LogStream {
    /// The next bytes, or `None` at the log's end.
    pub async fn next(&mut self) -> Result<Option<Bytes>, ApiError> {
        let Some(chunk) = self.api.next_chunk(&mut self.body, self.silence).await? else { return Ok(None) };
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        // A container's own line would have an end.
        if is_first && REMOVED_CONTAINER.iter().any(|start| chunk.starts_with(start)) && !chunk.contains(&b'\n') {
            let message = "the kubelet has removed the container, and its log with it".into();
            return Err(Refusal { code: 400, message, ..Refusal::default() }.into());
        }
        Ok(Some(chunk))
    }
}
