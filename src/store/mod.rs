//! Where tasks, Jobs, the history and log tails are kept: files in a data directory, or a PostgreSQL that replicas share.
//!
//! [`Backend`] is the one interface to both. docs/store.md describes what each stores.

mod embedded;
mod file;
mod history;
mod history_search;
mod overlay;
mod postgres;
mod room;
mod row;
mod searching;
mod space;
mod tail_file;
mod tails;

use std::{path::PathBuf, sync::Arc, time::Duration};

use jiff::Timestamp;

use self::{embedded::Embedded, postgres::Postgres, tails::TailPlace};
pub use self::{
    file::{Store, StoreError},
    history::History,
    postgres::{DatabaseUrl, UrlSource},
    searching::Search,
    tails::{Tail, TailLimits, Tails},
};
pub use crate::engine::Batch;
use crate::{
    engine::{Positions, Sharing, StoredTask},
    work::{Retention, Snapshot},
};

/// One cluster's store.
#[derive(Clone)]
pub struct Options {
    pub place: Place,
    pub retention: Retention,
    pub history: HistoryLimits,
}

#[derive(Clone)]
pub enum Place {
    File(DataFile),
    Database { url: UrlSource, guess_wait: Duration, import: Option<DataFile> },
}

#[derive(Clone)]
pub struct DataFile {
    pub path: PathBuf,
    /// The files of all configured clusters. Any other in the directory may be this cluster's under an earlier name.
    pub in_use: Vec<PathBuf>,
}

#[derive(Clone, Copy)]
pub struct HistoryLimits {
    /// Counted from the task's end.
    pub age: Duration,
    pub max_bytes: u64,
}

/// The cluster whose tasks are stored.
#[derive(Clone)]
pub struct Owner {
    pub name: String,
    /// The UID of its `kube-system` namespace. `None` where podherd may not read it.
    pub identity: Option<String>,
    /// Those that are watched. Empty means all. The tasks of others stay in the store, unserved.
    pub namespaces: Vec<String>,
}

/// What podherd starts with: the tasks and Jobs that are unfinished or retained, and how far they are up to date.
#[derive(Default)]
pub struct Contents {
    pub tasks: Vec<StoredTask>,
    pub positions: Positions,
    pub job_positions: Positions,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
    /// It may pass by itself, as an outage of the database does.
    pub is_transient: bool,
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        Self { message: error.to_string(), is_transient: false }
    }
}

/// Verdicts that other replicas have committed.
#[derive(Default)]
pub struct News {
    pub tasks: Vec<StoredTask>,
    pub has_more: bool,
}

pub struct Backend(Kind);

enum Kind {
    Embedded(Arc<Embedded>),
    Postgres(Arc<Postgres>),
}

impl Owner {
    fn watches(&self, namespace: &str) -> bool {
        self.namespaces.is_empty() || self.namespaces.iter().any(|watched| watched == namespace)
    }
}

impl Options {
    pub fn sharing(&self) -> Sharing {
        match self.place {
            Place::File(_) => Sharing::Private,
            Place::Database { guess_wait, .. } => Sharing::Shared { guess_wait },
        }
    }
}

impl Backend {
    pub async fn open(options: &Options, owner: &Owner, now: Timestamp) -> Result<(Self, Contents), Error> {
        match &options.place {
            Place::File(file) => {
                let (file, owner, history) = (file.clone(), owner.clone(), options.history);
                let (embedded, contents) = blocking(move || Embedded::open(&file, &owner, history)).await?;
                Ok((Self(Kind::Embedded(embedded.into())), contents))
            }
            Place::Database { url, import, .. } => {
                let postgres = Postgres::open(url, owner, options).await?;
                if let Some(file) = import {
                    postgres.import(file).await?;
                }
                let contents = postgres.load(now).await?;
                Ok((Self(Kind::Postgres(postgres.into())), contents))
            }
        }
    }

    /// Returns once the batch is durable, with the tasks for which another verdict had been committed before.
    /// After an error, write the same batch again.
    pub async fn write(&self, batch: &Arc<Batch>) -> Result<Vec<StoredTask>, Error> {
        match &self.0 {
            Kind::Embedded(embedded) => {
                let (embedded, batch) = (embedded.clone(), batch.clone());
                blocking(move || embedded.write(&batch)).await?;
                Ok(Vec::new())
            }
            Kind::Postgres(postgres) => postgres.write(batch).await,
        }
    }

    /// What other replicas have committed since the last call.
    pub async fn read_news(&self) -> Result<News, Error> {
        match &self.0 {
            Kind::Embedded(_) => Ok(News::default()),
            Kind::Postgres(postgres) => postgres.read_news().await,
        }
    }

    /// The ended task with this UID, also if its retention is over.
    pub async fn find_in_history(&self, uid: &str) -> Result<Option<Arc<Snapshot>>, Error> {
        match &self.0 {
            Kind::Embedded(embedded) => {
                let (embedded, uid) = (embedded.clone(), uid.to_owned());
                blocking(move || embedded.find_in_history(&uid)).await
            }
            Kind::Postgres(postgres) => postgres.find(uid).await,
        }
    }

    pub fn tails(&self, limits: TailLimits) -> Tails {
        match &self.0 {
            Kind::Embedded(embedded) => Tails::new(TailPlace::File(embedded.tails.clone()), limits),
            Kind::Postgres(postgres) => Tails::new(TailPlace::Postgres(postgres.clone()), limits),
        }
    }

    /// Removes the history that is past its limits.
    pub async fn prune(&self, now: Timestamp) -> Result<(), Error> {
        match &self.0 {
            Kind::Embedded(embedded) => {
                // In steps, so that a verdict never waits long for the files.
                loop {
                    let embedded = embedded.clone();
                    if blocking(move || embedded.prune_some(now)).await? == 0 {
                        return Ok(());
                    }
                }
            }
            Kind::Postgres(postgres) => postgres.prune(now).await,
        }
    }
}

/// Runs work on files away from the thread that serves.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, StoreError> + Send + 'static,
) -> Result<T, Error> {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => Ok(result?),
        Err(error) => Err(Error { message: format!("cannot use the data directory: {error}"), is_transient: false }),
    }
}
