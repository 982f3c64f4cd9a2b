//! Lists, reduced as they arrive.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::BodyExt;
use kube::client::Body;

use super::{
    Api, ApiError,
    api_server::UNDECODABLE,
    wire::{DecodeError, Encoded, Format, ListPage, ListReader, WireObject},
};
use crate::model::{Listing, Uid, Version};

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

impl Api {
    /// The current objects that `field_selector` matches, in all namespaces.
    pub async fn list_where<K: WireObject>(&self, field_selector: &str) -> Result<Listing<K>, ApiError> {
        self.admit().await?;
        self.list(None, Some(("fieldSelector", field_selector)), Freshness::Current, |_| true).await
    }

    /// The objects that `keep` accepts.
    pub async fn list<K: WireObject>(
        &self,
        namespace: Option<&str>,
        filter: Option<(&str, &str)>,
        freshness: Freshness,
        keep: impl Fn(&K) -> bool,
    ) -> Result<Listing<K>, ApiError> {
        let mut objects = Vec::new();
        let collect = |object| objects.extend(keep(&object).then(|| Arc::new(object)));
        let listing = self.list_each(namespace, filter, freshness, collect).await?;
        Ok(Listing { objects, ..listing })
    }

    /// Passes each object to `each` as it arrives. Returns the rest of the listing.
    pub(super) async fn list_each<K: WireObject>(
        &self,
        namespace: Option<&str>,
        filter: Option<(&str, &str)>,
        freshness: Freshness,
        mut each: impl FnMut(K),
    ) -> Result<Listing<K>, ApiError> {
        let mut unreadable = Vec::new();
        let item = |encoded: Encoded<'_>| match self.decoder().decode(&encoded) {
            Ok(object) => each(object),
            Err(error) => unreadable.extend(report_unreadable::<K>(&encoded, &error)),
        };
        let version = self.list_encoded::<K>(namespace, filter, freshness, item).await?;
        Ok(Listing { unreadable, version, ..Listing::default() })
    }

    /// Passes each object to `item` as its bytes arrive. Returns the list's version.
    pub async fn list_encoded<K: WireObject>(
        &self,
        namespace: Option<&str>,
        filter: Option<(&str, &str)>,
        freshness: Freshness,
        mut item: impl FnMut(Encoded<'_>),
    ) -> Result<Version, ApiError> {
        // A JSON page is held whole, and a cached list is one page however large.
        let mut cached = freshness == Freshness::Cached && self.format == Format::Protobuf;
        let mut next = String::new();
        loop {
            let position = if cached { ("resourceVersion", "0") } else { ("continue", next.as_str()) };
            let query = [("limit", PAGE_SIZE), position].into_iter().chain(filter);
            let response = self.open::<K>(namespace, query.collect(), LIST_SILENCE).await?;
            let was_cached = std::mem::take(&mut cached);
            if was_cached && Format::of_reply(response.headers()) == Format::Json {
                continue;
            }
            let page = self.read_page(response, &mut item).await?;
            if page.next.is_empty() {
                return Ok(page.version);
            }
            next = page.next;
        }
    }

    /// The version that a list would have now, for the cost of one object.
    pub(super) async fn current_version<K: WireObject>(&self, namespace: Option<&str>) -> Result<Version, ApiError> {
        let response = self.open::<K>(namespace, vec![("limit", "1")], LIST_SILENCE).await?;
        Ok(self.read_page(response, &mut |_| {}).await?.version)
    }

    async fn read_page(
        &self,
        response: Response<Body>,
        item: &mut impl FnMut(Encoded<'_>),
    ) -> Result<ListPage, ApiError> {
        let mut reader = ListReader::new(Format::of_reply(response.headers()));
        let mut body = response.into_body();
        while let Some(chunk) = self.next_chunk(&mut body, LIST_SILENCE).await? {
            reader.push(&chunk, item)?;
        }
        Ok(reader.finish(item)?)
    }

    /// Begins a list or a watch. kube's `ListParams` won't do: it drops `resourceVersion=0` from a paged list.
    pub(super) async fn open<K: WireObject>(
        &self,
        namespace: Option<&str>,
        query: Vec<(&str, &str)>,
        timeout: Duration,
    ) -> Result<Response<Body>, ApiError> {
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
        let request = Request::get(format!("{}?{query}", K::path(namespace))).body(Vec::new());
        let request = request.map_err(|error| self.unreachable(&error))?;
        self.send(request, self.format, timeout).await
    }

    pub(super) async fn next_chunk(&self, body: &mut Body, timeout: Duration) -> Result<Option<Bytes>, ApiError> {
        let frame = self.within(timeout, async { body.frame().await.transpose() }).await?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }
}

/// Logs and counts an object that is skipped because it can't be decoded. Returns its UID if that much is legible.
pub(super) fn report_unreadable<K: WireObject>(encoded: &Encoded<'_>, error: &DecodeError) -> Option<Uid> {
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
