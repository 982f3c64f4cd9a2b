//! The `sidecars` section of the configuration, with the catalog of the sidecars that podherd knows and how each is
//! told to quit. docs/sidecars.md and docs/reference.md describe every key.

use std::{
    collections::HashSet,
    num::{NonZeroU32, NonZeroUsize},
    time::Duration,
};

use serde::Deserialize;

use super::plan::endpoint::Endpoint;
use crate::{
    model::{Container, ContainerPattern, Glob, Interval, Namespace, Selector, check_dns_label, time::Period},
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

/// Stands for the endpoint's port in a command.
pub const PORT_PLACEHOLDER: &str = "{port}";

/// A kind of sidecar. In the configuration: a new one, or changes to the built-in one of that name.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CatalogEntry {
    pub name: String,
    containers: Option<Vec<Glob>>,
    images: Option<Vec<Glob>>,
    pub http: Option<Endpoint>,
    exec: Option<Vec<String>>,
    pub signal: Option<Signal>,
    stop_last: Option<bool>,
    pub exit_timeout: Option<Period>,
    flush_time: Option<Period>,
    exits_by_itself: Option<bool>,
}

#[derive(Clone, Copy, Debug, Deserialize, strum::AsRefStr)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE")]
pub enum Signal {
    Term,
    Int,
    Quit,
    Hup,
    Usr1,
    Usr2,
}

impl CatalogEntry {
    /// Empty where there is none.
    pub fn command(&self) -> &[String] {
        self.exec.as_deref().unwrap_or_default()
    }

    pub fn stops_last(&self) -> bool {
        self.stop_last == Some(true)
    }

    /// Something else ends it once the pod's other containers have ended, so podherd leaves it alone.
    pub fn exits_by_itself(&self) -> bool {
        self.exits_by_itself == Some(true)
    }

    fn pattern(&self) -> ContainerPattern {
        ContainerPattern {
            names: self.containers.clone().unwrap_or_default(),
            images: self.images.clone().unwrap_or_default(),
        }
    }

    fn over(self, base: Self) -> Self {
        Self {
            name: self.name,
            containers: self.containers.or(base.containers),
            images: self.images.or(base.images),
            http: self.http.or(base.http),
            exec: self.exec.or(base.exec),
            signal: self.signal.or(base.signal),
            stop_last: self.stop_last.or(base.stop_last),
            exit_timeout: self.exit_timeout.or(base.exit_timeout),
            flush_time: self.flush_time.or(base.flush_time),
            exits_by_itself: self.exits_by_itself.or(base.exits_by_itself),
        }
    }

    fn check(&self) -> Result<(), String> {
        let problem = if self.containers.is_none() && self.images.is_none() {
            "is not built in, so it needs `containers` or `images`"
        } else if self.http.is_none() && self.command().is_empty() && self.signal.is_none() && !self.exits_by_itself() {
            "needs `http`, `exec` or `signal`"
        } else if self.http.is_none() && self.command().iter().any(|word| word.contains(PORT_PLACEHOLDER)) {
            "has {port} in `exec`, so it needs `http`"
        } else {
            return Ok(());
        };
        Err(format!("the catalog entry {:?} {problem}", self.name))
    }
}

pub struct Catalog {
    /// In the order in which they are tried: the configured ones first.
    entries: Vec<(ContainerPattern, CatalogEntry)>,
    /// For a sidecar whose entry gives none, or that has no entry.
    flush_time: Duration,
}

impl Catalog {
    pub fn new(config: &SidecarConfig) -> Result<Self, String> {
        let mut built_in: Vec<CatalogEntry> =
            serde_saphyr::from_str(include_str!("catalog.yaml")).map_err(|error| error.to_string())?;
        let (mut entries, mut names) = (Vec::new(), HashSet::new());
        for entry in &config.catalog {
            check_dns_label(&entry.name).map_err(|problem| format!("catalog entry name: {problem}"))?;
            if !names.insert(&entry.name) {
                return Err(format!("the catalog entry {:?} is given twice", entry.name));
            }
            let base = built_in.extract_if(.., |base| base.name == entry.name).next();
            entries.push(base.into_iter().fold(entry.clone(), CatalogEntry::over));
        }
        entries.append(&mut built_in);
        entries.iter().try_for_each(CatalogEntry::check)?;
        let entries = entries.into_iter().map(|entry| (entry.pattern(), entry)).collect();
        Ok(Self { entries, flush_time: config.flush_time.0 })
    }

    /// The containers that are known sidecars, and so never a task's main one by default.
    pub fn patterns(&self) -> Vec<ContainerPattern> {
        self.entries.iter().map(|(pattern, _)| pattern.clone()).collect()
    }

    /// How long a sidecar may take to hand on the task's data and end by itself. Zero for one that holds none.
    pub(super) fn flush_time(&self, container: &Container) -> Duration {
        self.entry_for(container).and_then(|entry| entry.flush_time).map_or(self.flush_time, |period| period.0)
    }

    pub(super) fn entry_for(&self, container: &Container) -> Option<&CatalogEntry> {
        self.entries.iter().find(|(pattern, _)| pattern.matches(container)).map(|(_, entry)| entry)
    }
}
