//! Lists, reduced as they arrive.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::BodyExt;
use kube::client::Body;
use prometheus_client::metrics::counter::Counter;

use super::{
    Api, ApiError,
    wire::{DecodeError, Encoded, Format, Kind, ListReader},
};
use crate::{
    metrics,
    model::{Uid, Version},
};

pub static UNDECODABLE: LazyLock<Counter> = LazyLock::new(|| {
    metrics::register("undecodable_objects", "Objects skipped because they could not be decoded", Counter::default())
});

const PAGE_SIZE: &str = "500";
/// The API server itself gives a request a minute.
const LIST_SILENCE: Duration = Duration::from_secs(65);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    /// From the API server's cache, in one piece. Fast, but an absence proves nothing.
    Cached,
    /// As of now.
    Current,
}

#[derive(Debug)]
pub struct Listing<K> {
    pub objects: Vec<Arc<K>>,
    /// Objects that exist but could not be decoded.
    pub unreadable: Vec<Uid>,
    pub version: Version,
}

impl Api {
    /// The current objects that `field_selector` matches, in all namespaces.
    pub async fn list_where<K: Kind>(&self, field_selector: &str) -> Result<Listing<K>, ApiError> {
        self.admit().await?;
        self.list(None, Some(("fieldSelector", field_selector)), Freshness::Current, |_| true).await
    }

    /// The objects that `keep` accepts.
    pub async fn list<K: Kind>(
        &self,
        namespace: Option<&str>,
        filter: Option<(&str, &str)>,
        freshness: Freshness,
        keep: impl Fn(&K) -> bool,
    ) -> Result<Listing<K>, ApiError> {
        let (mut objects, mut unreadable) = (Vec::new(), Vec::new());
        let mut item = |encoded: Encoded<'_>| match self.decoder().decode(&encoded) {
            Ok(object) if keep(&object) => objects.push(Arc::new(object)),
            Ok(_) => {}
            Err(error) => unreadable.extend(report_unreadable::<K>(&encoded, &error)),
        };
        // A JSON page is held whole, and a cached list is one page however large.
        let mut cached = freshness == Freshness::Cached && self.format == Format::Protobuf;
        let mut next = String::new();
        loop {
            let position = if cached { ("resourceVersion", "0") } else { ("continue", next.as_str()) };
            let query = [("limit", PAGE_SIZE), position].into_iter().chain(filter);
            let response = self.open::<K>(namespace, query.collect(), LIST_SILENCE).await?;
            let format = Format::of_reply(response.headers());
            if std::mem::take(&mut cached) && format == Format::Json {
                continue;
            }
            let (mut reader, mut body) = (ListReader::new(format), response.into_body());
            while let Some(chunk) = self.next_chunk(&mut body, LIST_SILENCE).await? {
                reader.push(&chunk, &mut item)?;
            }
            let page = reader.finish(&mut item)?;
            if page.next.is_empty() {
                return Ok(Listing { objects, unreadable, version: page.version });
            }
            next = page.next;
        }
    }

    pub(super) async fn open<K: Kind>(
        &self,
        namespace: Option<&str>,
        query: Vec<(&str, &str)>,
        timeout: Duration,
    ) -> Result<Response<Body>, ApiError> {
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
        self.send(Request::get(format!("{}?{query}", K::path(namespace))), self.format, Vec::new(), timeout).await
    }

    pub(super) async fn next_chunk(&self, body: &mut Body, timeout: Duration) -> Result<Option<Bytes>, ApiError> {
        let frame = self.within(timeout, async { body.frame().await.transpose() }).await?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }
}

/// Logs an object that costs only itself, and returns its UID if that much is legible.
pub(super) fn report_unreadable<K: Kind>(encoded: &Encoded<'_>, error: &DecodeError) -> Option<Uid> {
    let uid = encoded.identity().map(|(uid, _)| uid);
    tracing::warn!(
        kind = K::PLURAL,
        uid = uid.as_deref(),
        error = error.to_string(),
        "skipping an object that cannot be decoded"
    );
    UNDECODABLE.inc();
    uid
}
