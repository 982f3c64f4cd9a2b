//! Kubernetes objects, reduced to the fields that a decision reads.

mod answers;
mod compression;
mod cron_job;
mod drain_policy;
mod features;
mod manifest;
mod matcher;
mod names;
mod objects;
pub mod packing;
mod pod;
mod pool;
mod selector;
pub mod time;

use std::{borrow::Cow, fmt::Display, sync::Arc};

use jiff::Timestamp;

pub use self::{
    answers::{ApiError, Obstacle, Refusal, Reply},
    compression::{Compressed, Compressor},
    cron_job::CronJob,
    drain_policy::DrainPolicy,
    features::{Feature, Features, SwitchedOff},
    manifest::{Launch, Manifest},
    matcher::LabelMatcher,
    names::*,
    objects::*,
    packing::Pairs,
    pod::*,
    pool::Pool,
    selector::*,
    time::Interval,
};

/// A string that needs no allocation up to 24 bytes, which most names and reasons are.
pub type Text = compact_str::CompactString;

/// Every index holds these, so it is one word wide.
pub type Uid = arcstr::ArcStr;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Meta {
    pub uid: Uid,
    pub namespace: Text,
    pub name: Text,
    pub version: Version,
    pub generation: i64,
    pub created: Option<Timestamp>,
    pub labels: Pairs,
    /// On a pod, only those that something reads: see `cluster::wire::Decoder`.
    pub annotations: Pairs,
}

/// A `resourceVersion`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Version(pub Text);

impl Version {
    /// Versions of one kind are ordered as numbers. False where either is not one.
    pub fn is_at_least(&self, other: &Self) -> bool {
        matches!((self.0.parse::<u128>(), other.0.parse::<u128>()), (Ok(this), Ok(other)) if this >= other)
    }

    /// False where either is not a number.
    pub fn is_after(&self, other: &Self) -> bool {
        self != other && self.is_at_least(other)
    }
}

/// The kinds of object that podherd watches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase", const_into_str)]
pub enum Resource {
    Events,
    Nodes,
    #[strum(serialize = "poddisruptionbudgets")]
    Budgets,
    Pods,
    Services,
    Jobs,
    Namespaces,
    CronJobs,
}

impl Resource {
    /// Its name in the API server's paths and in RBAC.
    pub const fn plural(self) -> &'static str {
        self.into_str()
    }
}

/// What the cache needs from each kind.
pub trait Object: Clone + Default + PartialEq + Send + Sync + 'static {
    const RESOURCE: Resource;

    fn meta(&self) -> &Meta;
    fn meta_mut(&mut self) -> &mut Meta;
}

macro_rules! impl_object {
    ($($kind:ty => $resource:ident),*) => {$(
        impl Object for $kind {
            const RESOURCE: Resource = Resource::$resource;

            fn meta(&self) -> &Meta {
                &self.meta
            }
            fn meta_mut(&mut self) -> &mut Meta {
                &mut self.meta
            }
        }
    )*};
}
impl_object!(Pod => Pods, Node => Nodes, Budget => Budgets, Event => Events, Service => Services, Job => Jobs);
impl_object!(ProtectedNamespace => Namespaces, CronJob => CronJobs);

/// What an informer reports.
#[derive(Debug)]
pub enum Update<K> {
    /// Everything that exists. Whatever it lacks was deleted unseen.
    Listed(Listing<K>),
    Applied(K),
    /// The object's last version.
    Deleted(K),
    /// Deleted, with a last version that could not be decoded.
    Vanished(Uid),
    /// Every change up to this version has been passed on, and the connection works.
    Reached(Version),
    /// A request failed. Another attempt follows.
    Failed(ApiError),
    /// The watch was closed before its time, so changes may have piled up.
    Interrupted,
    /// The changes that piled up during a failure or an interruption have all been passed on.
    CaughtUp,
    /// Changes since the last `Reached` are out of reach, or this is a cold start. A list follows.
    Missed,
}

#[derive(Debug, Default)]
pub struct Listing<K> {
    pub objects: Vec<Arc<K>>,
    /// Objects that exist but could not be decoded.
    pub unreadable: Vec<Uid>,
    /// Objects that were passed on one by one while the list was read.
    pub passed_on: Vec<Uid>,
    pub version: Version,
}

impl<K: Object> Listing<K> {
    /// Everything that exists.
    pub fn uids(&self) -> impl Iterator<Item = &Uid> {
        self.objects.iter().map(|object| &object.meta().uid).chain(&self.unreadable).chain(&self.passed_on)
    }
}

/// Cuts `text` to about `max_bytes`, and marks the cut.
pub fn shorten(text: &str, max_bytes: usize) -> Cow<'_, str> {
    if text.len() <= max_bytes {
        return text.into();
    }
    format!("{}…", &text[..text.floor_char_boundary(max_bytes)]).into()
}

/// Such as `1 pod` or `3 pods`.
pub fn counted<N: Display + PartialEq + From<u8>>(count: N, noun: &str) -> String {
    format!("{count} {noun}{}", if count == N::from(1) { "" } else { "s" })
}
