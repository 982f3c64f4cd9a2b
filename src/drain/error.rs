//! How a drain or a resumption fails, and the error that a call ends with for it.

use tonic::Code;

use super::plan::record::Unreadable;
use crate::{cluster::ApiError, error::Error, model::Text};

#[derive(Clone, Debug, thiserror::Error)]
pub enum DrainError {
    #[error("drains need a podherd that watches all namespaces; this one is confined to {}", .0.join(", "))]
    NamespaceScoped(Vec<String>),
    /// A watch that the call depends on is not current.
    #[error(transparent)]
    NotWatching(Error),
    #[error("podherd's watch has yet to show the node {0} as it is; call again")]
    CacheBehind(Text),
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error("a drain needs a Lease (leases.namespace), but {0}")]
    NoLease(ApiError),

    #[error("there is no node {0}")]
    NodeNotFound(Text),
    #[error("no node matches label_selector; min_nodes would wait for some")]
    NoNodeMatches,
    #[error("the node {0} has no drain")]
    NoDrain(Text),
    #[error("the node {node} is left alone: {problem}")]
    NewerFormat { node: Text, problem: Unreadable },

    #[error("the drain of {node} timed out, and the node stays cordoned; it was held by {remaining}")]
    TimedOut { node: Text, remaining: String },
    #[error("the drain of {0} was cancelled, and the node stays cordoned")]
    Cancelled(Text),
    #[error("the drain of {0} was cancelled: the node was uncordoned, or the drain taken off it")]
    Withdrawn(Text),
    #[error("the node {0} was deleted during its drain")]
    NodeDeleted(Text),
    #[error("the nodes were not healthy in time: {0}")]
    ResumeTimedOut(String),
}

impl DrainError {
    /// Whether a read or write of a node failed because there is no such node.
    pub(super) fn is_node_missing(&self) -> bool {
        match self {
            Self::NodeNotFound(_) => true,
            Self::Api(error) => error.code() == Some(404),
            _ => false,
        }
    }
}

impl From<DrainError> for Error {
    fn from(error: DrainError) -> Self {
        let message = error.to_string();
        match error {
            DrainError::NamespaceScoped(_) => Self::precondition("CONFINED", message),
            DrainError::NotWatching(error) => error,
            DrainError::CacheBehind(_) => Self::unavailable("CACHE_STALE", message),
            DrainError::Api(error) => error.into(),
            DrainError::NoLease(cause) if cause.code() == Some(404) => {
                Self::precondition("LEASE_NAMESPACE_MISSING", message)
            }
            DrainError::NoLease(cause) => {
                let cause = Self::from(cause);
                Self::new(cause.code, cause.reason, message)
            }
            DrainError::NodeNotFound(_) | DrainError::NoNodeMatches => Self::not_found("NODE_NOT_FOUND", message),
            DrainError::NoDrain(_) => Self::not_found("DRAIN_NOT_FOUND", message),
            DrainError::NewerFormat { .. } => Self::precondition("NEWER_FORMAT", message),
            DrainError::TimedOut { .. } => Self::new(Code::DeadlineExceeded, "DRAIN_TIMED_OUT", message),
            DrainError::Cancelled(_) | DrainError::Withdrawn(_) => {
                Self::new(Code::Cancelled, "DRAIN_CANCELLED", message)
            }
            DrainError::NodeDeleted(_) => Self::not_found("NODE_DELETED", message),
            DrainError::ResumeTimedOut(_) => Self::new(Code::DeadlineExceeded, "RESUME_TIMED_OUT", message),
        }
    }
}
