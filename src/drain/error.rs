//! How a drain or a resumption fails, and the error that a call ends with for it.

use tonic::Code;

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
    #[error("no node matches the label selector; the option min_nodes would wait for some")]
    NoNodeMatches,
    #[error("the node {0} has no drain")]
    NoDrain(Text),
    #[error("the node {node} is left alone: {problem}")]
    NewerFormat { node: Text, problem: String },
    #[error("the drain that this call would join has override_budgets, and you may not delete pods")]
    MayNotForce,

    #[error("no node matches the label selector")]
    EmptyPool,
    #[error("{count} nodes are selected, and a roll takes at most {limit} (drain.max_roll_nodes)")]
    PoolTooLarge { count: usize, limit: usize },
    #[error("the node {node} has no label {label}")]
    NoGroupLabel { node: Text, label: Text },
    #[error("the roll {0} goes by another label, which can't be changed while it runs")]
    GroupLabelChanged(Text),
    #[error("the node {node} is part of the roll {roll}, and two rolls can't share a node; join that one or cancel it")]
    NodeInRoll { node: Text, roll: Text },
    #[error("there is no roll {0}; one that has ended is forgotten after drain.roll_retention, or with its last node")]
    NoRoll(Text),
    #[error("the roll could not be stored on its nodes in time, and has not begun; call again")]
    RollNotStored,
    #[error("the roll {roll} has stopped, since the drain of {node} timed out; {left}")]
    RollTimedOut { roll: Text, node: Text, left: String },
    #[error("the roll {roll} was cancelled{cause}; {left}")]
    RollCancelled { roll: Text, cause: String, left: String },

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
            Self::Api(error) => error.is_not_found(),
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
            DrainError::NoLease(cause) if cause.is_not_found() => {
                Self::precondition("LEASE_NAMESPACE_MISSING", message)
            }
            DrainError::NoLease(cause) => {
                let cause = Self::from(cause);
                Self::new(cause.code, cause.reason, message)
            }
            DrainError::NodeNotFound(_) | DrainError::NoNodeMatches | DrainError::EmptyPool => {
                Self::not_found("NODE_NOT_FOUND", message)
            }
            DrainError::MayNotForce => Self::new(Code::PermissionDenied, "CALLER_FORBIDDEN", message),
            DrainError::PoolTooLarge { .. } => Self::over_limit(message),
            DrainError::NoGroupLabel { .. } | DrainError::GroupLabelChanged(_) => Self::invalid("by_label", message),
            DrainError::NodeInRoll { .. } => Self::precondition("NODE_IN_ROLL", message),
            DrainError::NoRoll(_) => Self::not_found("ROLL_NOT_FOUND", message),
            DrainError::RollNotStored => Self::unavailable("API_SERVER_UNAVAILABLE", message),
            DrainError::NoDrain(_) => Self::not_found("DRAIN_NOT_FOUND", message),
            DrainError::NewerFormat { .. } => Self::precondition("NEWER_FORMAT", message),
            DrainError::TimedOut { .. } | DrainError::RollTimedOut { .. } => {
                Self::new(Code::DeadlineExceeded, "DRAIN_TIMED_OUT", message)
            }
            DrainError::Cancelled(_) | DrainError::Withdrawn(_) | DrainError::RollCancelled { .. } => {
                Self::new(Code::Cancelled, "DRAIN_CANCELLED", message)
            }
            DrainError::NodeDeleted(_) => Self::not_found("NODE_DELETED", message),
            DrainError::ResumeTimedOut(_) => Self::new(Code::DeadlineExceeded, "RESUME_TIMED_OUT", message),
        }
    }
}
