//! Reading a container's log.

use std::time::Duration;

use bytes::Bytes;
use kube::{client::Body, core::subresource::LogParams};

use super::{
    Api, ApiError, Refusal,
    api::{REQUEST_TIMEOUT, collection},
    wire::Format,
};
use crate::model::Pod;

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
