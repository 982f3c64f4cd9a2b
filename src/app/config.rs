//! The configuration file. docs/configuration.md and docs/reference.md describe every key.

use std::{
    collections::HashSet,
    fs::DirBuilder,
    net::{Ipv4Addr, SocketAddr},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, anyhow, bail, ensure};
use serde::Deserialize;

use crate::{
    bad_nodes::NodesConfig,
    cluster::wire::{Decoder, Format},
    drain, input,
    logs::LogsConfig,
    model::{Features, Interval, Namespace, check_label_value, time::Period},
    protect::ProtectConfig,
    server::{self, AuthConfig, Limits, TlsConfig},
    sidecar,
    store::{DataFile, DataPath, DatabaseUrl, HistoryLimits, Place, StoreSettings, UrlSource, WAYS_ON},
    task::{FaultRule, ProfileConfig, Rules, TaskConfig},
    work::Retention,
};

const MAX_FILE_MIB: u64 = 1;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub listen: Option<SocketAddr>,
    pub admin_listen: Option<SocketAddr>,
    pub data_dir: Option<PathBuf>,
    /// Keeps everything in memory alone, in place of the default data directory.
    pub no_store: bool,
    /// Set by `use_default_store`.
    #[serde(skip)]
    default_data_dir: Option<PathBuf>,
    #[serde(deserialize_with = "section")]
    pub store: StoreConfig,
    pub log_format: LogFormat,
    pub read_only: bool,
    #[serde(deserialize_with = "section")]
    pub features: Features,
    /// Allows listening beyond loopback without authentication or TLS.
    pub insecure: bool,
    pub tls: Option<TlsConfig>,
    #[serde(deserialize_with = "section")]
    pub auth: AuthConfig,
    /// For each cluster that names none of its own.
    pub namespaces: Vec<Namespace>,
    /// The first is the default one.
    #[serde(deserialize_with = "section")]
    pub clusters: Vec<ClusterConfig>,
    #[serde(deserialize_with = "section")]
    pub watch: WatchConfig,
    #[serde(deserialize_with = "section")]
    pub tasks: TaskConfig,
    #[serde(deserialize_with = "section")]
    pub profiles: Vec<ProfileConfig>,
    #[serde(deserialize_with = "section")]
    pub fault_rules: Vec<FaultRule>,
    #[serde(deserialize_with = "section")]
    pub logs: LogsConfig,
    #[serde(deserialize_with = "section")]
    pub sidecars: sidecar::SidecarConfig,
    #[serde(deserialize_with = "section")]
    pub drain: drain::DrainConfig,
    #[serde(deserialize_with = "section")]
    pub nodes: NodesConfig,
    /// Switches the admission webhooks on, for the first cluster.
    pub protect: Option<ProtectConfig>,
    #[serde(deserialize_with = "section")]
    pub leases: LeaseConfig,
    #[serde(deserialize_with = "section")]
    pub limits: Limits,
}

/// A section whose entries are all commented out is null in YAML.
fn section<'de, D: serde::Deserializer<'de>, T: Deserialize<'de> + Default>(yaml: D) -> Result<T, D::Error> {
    Option::deserialize(yaml).map(Option::unwrap_or_default)
}

#[derive(Clone, Copy, Debug, Default, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClusterConfig {
    pub name: ClusterName,
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub namespaces: Option<Vec<Namespace>>,
}

impl Default for ClusterConfig {
    /// The cluster that kubectl would use.
    fn default() -> Self {
        Self { name: ClusterName("default".into()), kubeconfig: None, context: None, namespaces: None }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WatchConfig {
    pub heartbeat_interval: Interval,
    pub missing_after: Period,
    pub upstream_timeout: Interval,
    pub wire_format: Format,
}

impl Default for WatchConfig {
    fn default() -> Self {
        Self {
            heartbeat_interval: Interval(Duration::from_secs(5)),
            missing_after: Period::secs(30),
            upstream_timeout: Interval(Duration::from_secs(20)),
            wire_format: Format::default(),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LeaseConfig {
    pub namespace: Option<Namespace>,
    pub duration: Interval,
}

impl Default for LeaseConfig {
    fn default() -> Self {
        Self { namespace: None, duration: Interval(Duration::from_secs(15)) }
    }
}

/// Also a file name in the data directory, and a metric label.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct ClusterName(pub String);

impl TryFrom<String> for ClusterName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        if name.is_empty() {
            Err("a cluster needs a name".into())
        } else {
            check_label_value(&name).map(|()| Self(name))
        }
    }
}

impl Config {
    /// The defaults where there is no file.
    pub fn load(path: Option<&Path>) -> anyhow::Result<Self> {
        let Some(path) = path else { return Ok(Self::default()) };
        let config = input::read_text(path, MAX_FILE_MIB).and_then(|text| Self::parse(&text));
        config.with_context(|| format!("config file {}", path.display()))
    }

    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let mut documents = input::parse_yaml::<Self>(text)?;
        ensure!(documents.len() <= 1, "it holds {} YAML documents, and must hold one", documents.len());
        let config = documents.pop().unwrap_or_default();
        let mut names = HashSet::new();
        if let Some(twice) = config.clusters.iter().find(|cluster| !names.insert(&cluster.name.0)) {
            bail!("the cluster {:?} is given twice", twice.name.0);
        }
        if let Some(tls) = &config.tls {
            ensure!(
                tls.client_ca_file.is_some() || !tls.require_client_cert,
                "tls.require_client_cert needs tls.client_ca_file"
            );
            ensure!(
                tls.client_ca_file.is_none() || config.auth.enabled,
                "tls.client_ca_file needs auth.enabled, or callers would go unchecked"
            );
        }
        ensure!(
            config.protect.is_none() || config.features.placement,
            "protect needs features.placement, to read nodes"
        );
        config.store.source()?;
        config.logs.check().map_err(|problem| anyhow!("logs: {problem}"))?;
        config.sidecars.check_profiles(&config.rules()?).map_err(|problem| anyhow!("sidecars: {problem}"))?;
        Ok(config)
    }

    /// Takes the default data directory, unless a store is named or `no_store` is set.
    pub fn use_default_store(&mut self) -> anyhow::Result<()> {
        let has_store = self.data_dir.is_some() || self.store.source()?.is_some();
        ensure!(!(has_store && self.no_store), "no_store can't be used with a data directory or a store's URL");
        if !has_store && !self.no_store {
            self.default_data_dir = Some(default_directory()?);
        }
        Ok(())
    }

    pub fn listen(&self) -> SocketAddr {
        self.listen.unwrap_or((Ipv4Addr::LOCALHOST, 50051).into())
    }

    /// Refuses to listen beyond loopback without authentication and TLS, since a caller can evict any pod.
    pub fn check_exposure(&self) -> anyhow::Result<()> {
        let listen = self.listen();
        if self.insecure || listen.ip().to_canonical().is_loopback() {
            return Ok(());
        }
        let lacks = match (self.auth.enabled, &self.tls) {
            (true, Some(_)) => return Ok(()),
            (true, None) => "TLS, since callers' tokens would travel in the clear",
            (false, _) => "authentication",
        };
        bail!("refusing to listen on {listen} without {lacks}; configure `auth` and `tls`, or pass --insecure")
    }

    pub fn server(&self) -> server::ServerOptions {
        server::ServerOptions {
            limits: self.limits.clone(),
            auth: self.auth.clone(),
            read_only: self.read_only,
            heartbeat_interval: self.watch.heartbeat_interval.0,
            missing_after: self.watch.missing_after.0,
        }
    }

    pub fn webhook_tls(&self) -> Option<TlsConfig> {
        let ProtectConfig { cert_file, key_file, .. } = self.protect.clone()?;
        Some(TlsConfig { cert_file, key_file, client_ca_file: None, require_client_cert: false })
    }

    pub fn keeps_tails(&self) -> bool {
        self.logs.keep_tail && self.features.logs
    }

    pub fn catalog(&self) -> anyhow::Result<sidecar::Catalog> {
        sidecar::Catalog::new(&self.sidecars).map_err(|problem| anyhow!("sidecars: {problem}"))
    }

    pub fn rules(&self) -> anyhow::Result<Rules> {
        let mut rules = Rules::new(&self.tasks, &self.profiles, self.catalog()?.patterns())
            .map_err(|problem| anyhow!("profiles: {problem}"))?
            .with_fault_rules(&self.fault_rules)
            .map_err(|problem| anyhow!("fault_rules: {problem}"))?;
        rules.wait_for_tail = self.keeps_tails().then_some(self.logs.max_delay.0);
        rules.watch_timeout = self.watch.upstream_timeout.0;
        rules.reads_nodes = self.features.placement;
        rules.max_hold = self.protect.as_ref().map(|protect| protect.max_hold.0);
        rules.drain_notice = drain::notice;
        Ok(rules)
    }
}

/// A decoder that keeps the pod annotations that anything reads.
pub fn decoder(rules: &Rules) -> Decoder {
    Decoder::new(rules.pod_annotations().chain(drain::POD_ANNOTATIONS.iter().copied()))
        .with_labels(rules.pod_labels().chain(drain::POD_LABELS.iter().copied()))
}

const DEFAULT_HISTORY: Duration = Duration::from_secs(30 * 24 * 3600);

/// The `store` section of the configuration.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StoreConfig {
    pub url: Option<DatabaseUrl>,
    pub url_file: Option<PathBuf>,
    pub guess_wait: Period,
}

impl Default for StoreConfig {
    fn default() -> Self {
        Self { url: None, url_file: None, guess_wait: Period::secs(5) }
    }
}

impl StoreConfig {
    fn source(&self) -> anyhow::Result<Option<UrlSource>> {
        match (&self.url, &self.url_file) {
            (Some(_), Some(_)) => bail!("give store.url or store.url_file, not both"),
            (Some(url), None) => Ok(Some(UrlSource::Given(url.clone()))),
            (None, Some(path)) if path.to_string_lossy().contains("://") => {
                bail!("store.url_file is a URL; give the path of a file that holds it, or use store.url")
            }
            (None, path) => Ok(path.clone().map(UrlSource::File)),
        }
    }
}

/// `$XDG_STATE_HOME/podherd`, which this creates for its owner alone: labels and logs can be private.
fn default_directory() -> anyhow::Result<PathBuf> {
    let home = xdg::BaseDirectories::new().get_state_home();
    let directory =
        home.with_context(|| format!("there is no home for the data directory; {WAYS_ON}"))?.join("podherd");
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&directory)
        .map_err(|error| anyhow!("cannot create the data directory {}: {error}; {WAYS_ON}", directory.display()))?;
    Ok(directory)
}

impl Config {
    /// The store of the cluster at `server`, if it has one. A data file that was named is checked here, so that a bad one
    /// stops podherd before it listens.
    pub(super) fn store_settings(
        &self,
        cluster: &str,
        server: &str,
        retention: Retention,
    ) -> anyhow::Result<Option<StoreSettings>> {
        let file = self.data_dir.as_deref().map(|directory| self.data_file(directory, cluster));
        if let Some(file) = &file {
            DataFile::check(&file.path, None)?;
        }
        let place = if let Some(url) = self.store.source()? {
            url.read().map_err(|problem| anyhow!(problem))?;
            Place::Database { url, guess_wait: self.store.guess_wait.0, import: file }
        } else if let Some((directory, file)) = self.data_dir.as_ref().zip(file) {
            std::fs::create_dir_all(directory)
                .with_context(|| format!("cannot create the data directory {}", directory.display()))?;
            Place::Directory(file)
        } else if let Some(directory) = &self.default_data_dir {
            Place::DefaultDirectory { path: self.data_file(directory, cluster), server: server.into() }
        } else if self.tasks.history.is_some_and(|history| !history.0.is_zero()) {
            bail!("tasks.history needs a store to keep it in: pass --data-dir or --store")
        } else {
            return Ok(None);
        };
        let history = HistoryLimits {
            age: self.tasks.history.map_or(DEFAULT_HISTORY, |history| history.0),
            max_bytes: self.tasks.max_history_bytes,
        };
        Ok(Some(StoreSettings { place, retention, history }))
    }

    fn data_file(&self, directory: &Path, cluster: &str) -> DataPath {
        let path_of = |cluster: &str| directory.join(format!("{cluster}.redb"));
        DataPath { path: path_of(cluster), in_use: self.clusters.iter().map(|it| path_of(&it.name.0)).collect() }
    }
}
