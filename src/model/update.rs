//! What an informer reports.

use std::sync::Arc;

use super::{ApiError, Uid, Version};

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
}

#[derive(Debug)]
pub struct Listing<K> {
    pub objects: Vec<Arc<K>>,
    /// Objects that exist but could not be decoded.
    pub unreadable: Vec<Uid>,
    pub version: Version,
}

impl<K> Default for Listing<K> {
    fn default() -> Self {
        Self { objects: Vec::new(), unreadable: Vec::new(), version: Version::default() }
    }
}
