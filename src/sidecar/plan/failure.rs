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

/// As text, this is the `ErrorInfo.reason`, which is part of the contract. docs/sidecars.md explains each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE", const_into_str)]
pub enum ShutdownReason {
    ApiServerForbade,
    CacheStale,
    CallerForbidden,
    #[strum(serialize = "INVALID_FIELD")]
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
