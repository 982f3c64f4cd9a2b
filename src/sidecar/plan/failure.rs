//! Why a pod's sidecars may not be stopped, or did not stop.

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct ShutdownFailure {
    pub reason: ShutdownReason,
    pub message: String,
}

impl ShutdownFailure {
    pub fn new(reason: ShutdownReason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }
}

/// docs/sidecars.md explains each of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShutdownReason {
    ApiServerForbade,
    CacheStale,
    CallerForbidden,
    NoSuchContainer,
    NoWayToStop,
    NotASidecar,
    PodNotFound,
    QuitEndpointOff,
    QuitFailed,
    QuitTimedOut,
    SidecarNotStarted,
    SidecarRestarts,
    SidecarStillRunning,
    SidecarTooOld,
    SidecarUnknown,
    WorkNotDone,
}

impl ShutdownReason {
    /// The `ErrorInfo.reason`, which is part of the contract.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::ApiServerForbade => "API_SERVER_FORBADE",
            Self::CacheStale => "CACHE_STALE",
            Self::CallerForbidden => "CALLER_FORBIDDEN",
            Self::NoSuchContainer => "INVALID_FIELD",
            Self::NoWayToStop => "NO_WAY_TO_STOP",
            Self::NotASidecar => "NOT_A_SIDECAR",
            Self::PodNotFound => "POD_NOT_FOUND",
            Self::QuitEndpointOff => "QUIT_ENDPOINT_OFF",
            Self::QuitFailed => "QUIT_FAILED",
            Self::QuitTimedOut => "QUIT_TIMED_OUT",
            Self::SidecarNotStarted => "SIDECAR_NOT_STARTED",
            Self::SidecarRestarts => "SIDECAR_RESTARTS",
            Self::SidecarStillRunning => "SIDECAR_STILL_RUNNING",
            Self::SidecarTooOld => "SIDECAR_TOO_OLD",
            Self::SidecarUnknown => "SIDECAR_UNKNOWN",
            Self::WorkNotDone => "WORK_NOT_DONE",
        }
    }
}
