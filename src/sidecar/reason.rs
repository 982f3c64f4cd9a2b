//! The `ErrorInfo.reason`s of ShutdownSidecar. docs/sidecars.md explains them.

pub const CACHE_STALE: &str = "CACHE_STALE";
pub const NO_WAY_TO_STOP: &str = "NO_WAY_TO_STOP";
pub const NOT_A_SIDECAR: &str = "NOT_A_SIDECAR";
pub const POD_NOT_FOUND: &str = "POD_NOT_FOUND";
pub const QUIT_ENDPOINT_OFF: &str = "QUIT_ENDPOINT_OFF";
pub const QUIT_FAILED: &str = "QUIT_FAILED";
pub const QUIT_TIMED_OUT: &str = "QUIT_TIMED_OUT";
pub const SIDECAR_NOT_STARTED: &str = "SIDECAR_NOT_STARTED";
pub const SIDECAR_RESTARTS: &str = "SIDECAR_RESTARTS";
pub const SIDECAR_STILL_RUNNING: &str = "SIDECAR_STILL_RUNNING";
pub const SIDECAR_TOO_OLD: &str = "SIDECAR_TOO_OLD";
pub const SIDECAR_UNKNOWN: &str = "SIDECAR_UNKNOWN";
pub const WORK_NOT_DONE: &str = "WORK_NOT_DONE";
