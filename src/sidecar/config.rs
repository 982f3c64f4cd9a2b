//! The `sidecars` section of the configuration. docs/sidecars.md describes every key.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    time::Duration,
};

use serde::Deserialize;

use super::catalog::CatalogEntry;
use crate::{
    model::{Interval, Namespace, Selector, time::Period},
    task::Rules,
};

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SidecarConfig {
    pub(super) tries: NonZeroU32,
    pub(super) retry_delay: Interval,
    pub(super) request_timeout: Interval,
    pub(super) exit_timeout: Period,
    pub(super) start_timeout: Period,
    pub(super) flush_time: Period,
    pub(super) auto: AutoConfig,
    pub(super) catalog: Vec<CatalogEntry>,
}

impl Default for SidecarConfig {
    fn default() -> Self {
        Self {
            tries: const { NonZeroU32::new(3).expect("not zero") },
            retry_delay: Interval(Duration::from_millis(500)),
            request_timeout: Interval(Duration::from_secs(5)),
            exit_timeout: Period::secs(30),
            start_timeout: Period::secs(120),
            flush_time: Period::secs(30),
            auto: AutoConfig::default(),
            catalog: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AutoConfig {
    pub enabled: bool,
    /// Empty means all.
    pub namespaces: Vec<Namespace>,
    pub selector: Selector,
    /// Empty means all.
    pub profiles: Vec<String>,
    pub concurrency: NonZeroUsize,
    /// The first wait after a failure.
    pub backoff: Interval,
}

impl Default for AutoConfig {
    fn default() -> Self {
        Self {
            enabled: false,
            namespaces: Vec::new(),
            selector: Selector::default(),
            profiles: Vec::new(),
            concurrency: const { NonZeroUsize::new(16).expect("not zero") },
            backoff: Interval(Duration::from_secs(10)),
        }
    }
}

impl SidecarConfig {
    /// `--auto-shutdown-sidecars`.
    pub fn enable_auto(&mut self) {
        self.auto.enabled = true;
    }

    pub fn is_auto(&self) -> bool {
        self.auto.enabled
    }

    /// A misspelt profile would silently leave every pod alone.
    pub fn check_profiles(&self, rules: &Rules) -> Result<(), String> {
        let unknown = self.auto.profiles.iter().find(|name| rules.profile_named(name).is_none());
        unknown.map_or(Ok(()), |name| Err(format!("auto.profiles: there is no profile {name:?}")))
    }
}
