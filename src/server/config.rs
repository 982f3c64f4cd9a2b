//! What the server needs of the configuration.

use std::time::Duration;

use super::{AuthConfig, Limits};

#[derive(Clone, Debug)]
pub struct Config {
    pub limits: Limits,
    pub auth: AuthConfig,
    /// Calls that would change a cluster are refused.
    pub read_only: bool,
    pub heartbeat_interval: Duration,
    /// How long a watch waits before it reports expected keys as missing.
    pub missing_after: Duration,
}
