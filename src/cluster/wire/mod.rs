//! The seam between the API server's bytes and the model, for JSON and for protobuf.

mod cron_job;
mod field;
mod frames;
mod job;
mod meta;
mod objects;
mod pod;
mod requests;
#[cfg(test)]
mod tests;

use std::{borrow::Cow, sync::Arc};

use foldhash::HashSet;

pub use self::frames::{ListPage, ListReader, WatchEvent, WatchReader};
use self::{
    field::Lazy,
    meta::{Header, Labelled},
};
use crate::model::{ContainerSpec, Meta, Object, Owner, Pool, Uid, Version};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Protobuf,
    Json,
}

impl Format {
    pub fn accept_header(self) -> &'static str {
        match self {
            Self::Protobuf => "application/vnd.kubernetes.protobuf, application/json",
            Self::Json => "application/json",
        }
    }

    pub fn of_reply(headers: &http::HeaderMap) -> Self {
        match headers.get(http::header::CONTENT_TYPE) {
            Some(value) if value.as_bytes().starts_with(b"application/vnd.kubernetes.protobuf") => Self::Protobuf,
            _ => Self::Json,
        }
    }
}

/// Never quotes a container's args or env, which no message declares outside a `Lazy`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DecodeError(Cow<'static, str>);

impl DecodeError {
    #[cold]
    fn new(problem: impl Into<Cow<'static, str>>) -> Self {
        Self(problem.into())
    }
}

impl From<serde_json::Error> for DecodeError {
    fn from(error: serde_json::Error) -> Self {
        Self::new(error.to_string())
    }
}

/// One object, still encoded.
pub struct Encoded<'a>(Lazy<'a>);

impl<'a> Encoded<'a> {
    pub fn json(text: &'a serde_json::value::RawValue) -> Self {
        Self(Lazy::Json(text))
    }

    /// A bare message, as in a list.
    pub fn protobuf(message: &'a [u8]) -> Self {
        Self(Lazy::Protobuf(message))
    }

    /// A whole response body. In protobuf it comes in an envelope.
    pub fn body(format: Format, body: &'a [u8]) -> Result<Self, DecodeError> {
        match format {
            Format::Json => Ok(Self::json(serde_json::from_slice(body)?)),
            Format::Protobuf => frames::open_envelope(body).map(Self::protobuf),
        }
    }

    /// The UID and version alone, which may be legible where the rest is not.
    pub fn identity(&self) -> Option<(Uid, Version)> {
        let metadata = self.0.read::<Header<'_>>().ok()?.metadata;
        Some((Uid::from(&*metadata.uid), Version((*metadata.resource_version).into())))
    }

    /// Reads an error's `Status`.
    pub fn refusal(&self) -> Result<super::Refusal, DecodeError> {
        self.0.read::<meta::Status<'_>>().map(Into::into)
    }
}

/// A kind that podherd lists and watches.
pub trait WireObject: Object {
    /// Such as `/api/v1`.
    const API: &'static str;
    const PLURAL: &'static str = Self::RESOURCE.plural();
    const NAMESPACED: bool = true;
    /// What the API server is asked to leave out.
    const FILTER: Option<(&'static str, &'static str)> = None;
    /// The cache keeps this kind packed, so a whole list of it would take several times the cache's memory.
    const IS_LISTED_IN_PIECES: bool = false;

    fn decode(encoded: &Encoded<'_>, decoder: &Decoder) -> Result<Self, DecodeError>;

    /// False for an object that `FILTER` lets through, and that podherd has no use for.
    fn is_wanted(&self) -> bool {
        true
    }

    /// The collection's path, in one namespace or in all.
    fn path(namespace: Option<&str>) -> String {
        match namespace {
            Some(namespace) if Self::NAMESPACED => format!("{}/namespaces/{namespace}/{}", Self::API, Self::PLURAL),
            _ => format!("{}/{}", Self::API, Self::PLURAL),
        }
    }
}

/// How many labels of a pod or a Job are kept, besides those that podherd reads.
pub const MAX_LABELS: usize = 500;

/// Knows which pod annotations to keep, since the rest can be large and hold secrets, and which labels never to drop.
#[derive(Clone, Debug, Default)]
pub struct Decoder {
    wanted_annotations: HashSet<String>,
    wanted_labels: HashSet<String>,
    shared: Arc<SharedByPods>,
}

#[derive(Debug, Default)]
struct SharedByPods {
    labels: Pool<[u8]>,
    owners: Pool<Owner>,
    containers: Pool<ContainerSpec>,
}

impl Decoder {
    pub fn new(wanted_annotations: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { wanted_annotations: wanted_annotations.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    pub fn with_labels<'a>(self, wanted_labels: impl Iterator<Item = &'a str>) -> Self {
        Self { wanted_labels: wanted_labels.map(Into::into).collect(), ..self }
    }

    pub fn decode<K: WireObject>(&self, encoded: &Encoded<'_>) -> Result<K, DecodeError> {
        K::decode(encoded, self)
    }

    /// An object's names, labels and annotations alone, which may be legible where the rest is not.
    pub fn names_and_labels(&self, encoded: &Encoded<'_>) -> Result<Meta, DecodeError> {
        Ok(encoded.0.read::<Labelled<'_>>()?.metadata.reduce(|annotation| self.wants(annotation)))
    }

    /// Drops the labels past `MAX_LABELS`, in the order of their keys.
    fn bound_labels(&self, mut meta: Meta) -> Meta {
        if meta.labels.len() <= MAX_LABELS {
            return meta;
        }
        let is_wanted = |(key, _): &(&str, &str)| self.wanted_labels.contains(*key);
        let (wanted, others): (Vec<_>, Vec<_>) = meta.labels.iter().partition(is_wanted);
        if let Some(dropped @ 1..) = others.len().checked_sub(MAX_LABELS) {
            let (namespace, name) = (&*meta.namespace, &*meta.name);
            tracing::warn!(namespace, name, dropped, "an object has more than {MAX_LABELS} labels; ignoring the rest");
        }
        meta.labels = wanted.into_iter().chain(others.into_iter().take(MAX_LABELS)).collect();
        meta
    }

    fn wants(&self, annotation: &str) -> bool {
        annotation.starts_with("podherd.dev/") || self.wanted_annotations.contains(annotation)
    }
}
