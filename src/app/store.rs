//! Which store the configuration asks for.

use std::{
    fs::DirBuilder,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, anyhow, bail};
use serde::Deserialize;

use super::Config;
use crate::{
    model::time::Period,
    store::{DataFile, DataPath, DatabaseUrl, HistoryLimits, Place, StoreSettings, UrlSource, WAYS_ON},
    work::Retention,
};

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
    pub(super) fn source(&self) -> anyhow::Result<Option<UrlSource>> {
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
pub fn default_directory() -> anyhow::Result<PathBuf> {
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

/// The store of the cluster at `server`, if it has one. A data file that was named is checked here, so that a bad one
/// stops podherd before it listens.
pub(super) fn settings(
    config: &Config,
    cluster: &str,
    server: &str,
    retention: Retention,
) -> anyhow::Result<Option<StoreSettings>> {
    let file = config.data_dir.as_deref().map(|directory| data_file(config, directory, cluster));
    if let Some(file) = &file {
        DataFile::check(&file.path, None)?;
    }
    let place = if let Some(url) = config.store.source()? {
        url.read().map_err(|problem| anyhow!(problem))?;
        Place::Database { url, guess_wait: config.store.guess_wait.0, import: file }
    } else if let Some((directory, file)) = config.data_dir.as_ref().zip(file) {
        std::fs::create_dir_all(directory)
            .with_context(|| format!("cannot create the data directory {}", directory.display()))?;
        Place::Directory(file)
    } else if let Some(directory) = &config.default_data_dir {
        Place::DefaultDirectory { path: data_file(config, directory, cluster), server: server.into() }
    } else if config.tasks.history.is_some_and(|history| !history.0.is_zero()) {
        bail!("tasks.history needs a store to keep it in: pass --data-dir or --store")
    } else {
        return Ok(None);
    };
    let history = HistoryLimits {
        age: config.tasks.history.map_or(DEFAULT_HISTORY, |history| history.0),
        max_bytes: config.tasks.max_history_bytes,
    };
    Ok(Some(StoreSettings { place, retention, history }))
}

fn data_file(config: &Config, directory: &Path, cluster: &str) -> DataPath {
    let path_of = |cluster: &str| directory.join(format!("{cluster}.redb"));
    DataPath { path: path_of(cluster), in_use: config.clusters.iter().map(|it| path_of(&it.name.0)).collect() }
}
