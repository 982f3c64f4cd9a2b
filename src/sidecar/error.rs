//! How a shutdown fails, and the error that a call ends with for it.

use tonic::Code;

use super::plan::failure::{ShutdownFailure, ShutdownReason};
use crate::{cluster::ApiError, error::Error, model::SwitchedOff};

#[derive(Clone, Debug, thiserror::Error)]
pub enum ShutdownError {
    /// The sidecars may not be stopped, or did not stop.
    #[error(transparent)]
    Failed(#[from] ShutdownFailure),
    /// The pod could not be read.
    #[error(transparent)]
    Api(#[from] ApiError),
    /// podherd has no current watch on the pod.
    #[error(transparent)]
    NotWatching(Error),
    #[error(transparent)]
    SwitchedOff(#[from] SwitchedOff),
}

impl ShutdownError {
    /// The reason, where it lies with the pod or its sidecars.
    pub fn reason(&self) -> Option<ShutdownReason> {
        match self {
            Self::Failed(failure) => Some(failure.reason),
            Self::Api(_) | Self::NotWatching(_) | Self::SwitchedOff(_) => None,
        }
    }

    /// Whether the API server may well answer the same request the next time.
    pub(super) fn is_transient(&self) -> bool {
        match self {
            Self::Api(error) => !error.is_lasting() && !error.is_conflict(),
            Self::Failed(_) | Self::NotWatching(_) | Self::SwitchedOff(_) => false,
        }
    }
}

impl From<ShutdownError> for Error {
    fn from(error: ShutdownError) -> Self {
        match error {
            ShutdownError::Failed(failure) => failure.into(),
            ShutdownError::Api(error) => error.into(),
            ShutdownError::NotWatching(error) => error,
            ShutdownError::SwitchedOff(off) => off.into(),
        }
    }
}

impl From<ShutdownFailure> for Error {
    fn from(ShutdownFailure { reason, message }: ShutdownFailure) -> Self {
        let code = match reason {
            ShutdownReason::NoSuchContainer => return Self::invalid("containers", message),
            ShutdownReason::PodNotFound => Code::NotFound,
            ShutdownReason::ApiServerForbade | ShutdownReason::CallerForbidden => Code::PermissionDenied,
            ShutdownReason::CacheStale | ShutdownReason::QuitFailed => Code::Unavailable,
            ShutdownReason::QuitTimedOut | ShutdownReason::SidecarNotStarted | ShutdownReason::SidecarStillRunning => {
                Code::DeadlineExceeded
            }
            ShutdownReason::NoWayToStop
            | ShutdownReason::NotASidecar
            | ShutdownReason::QuitEndpointOff
            | ShutdownReason::SidecarRestarts
            | ShutdownReason::SidecarTooOld
            | ShutdownReason::SidecarUnknown
            | ShutdownReason::WorkNotDone => Code::FailedPrecondition,
        };
        Self::new(code, reason.into_str(), message)
    }
}
