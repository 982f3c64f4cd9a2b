//! Where tasks, Jobs, the history and log tails are kept: files in a data directory, or a PostgreSQL that replicas share.
//!
//! [`Store`] is the one interface to both, and only [`open`] chooses between them. docs/store.md describes what each stores.

mod directory;
mod interface;
mod postgres;
mod row;
mod share;
mod tails;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use self::{directory::DataDirectory, postgres::Postgres};
pub use self::{
    directory::{DataFile, DataPath, HistoryFile, TailFile},
    interface::{Contents, HistoryLimits, LogTail, News, Scope, Search, Store, StoreError},
    postgres::{ABANDONED_AFTER, DatabaseUrl, UrlSource},
    tails::{TailLimits, Tails},
};
use crate::{api::StoreKind, engine::Sharing, work::Retention};

/// What to do where the default directory is in use or can't be written.
pub const WAYS_ON: &str =
    "name another directory with --data-dir, share a PostgreSQL with --store, or keep nothing with --no-store";

/// One cluster's store.
#[derive(Clone)]
pub struct StoreSettings {
    pub place: Place,
    pub retention: Retention,
    pub history: HistoryLimits,
}

#[derive(Clone)]
pub enum Place {
    Directory(DataPath),
    /// The default directory, which serves one kube context after another. Each cluster has a folder in it, named for
    /// its identity, or where podherd may not read that, for the address of its API `server`.
    DefaultDirectory {
        path: DataPath,
        server: String,
    },
    Database {
        url: UrlSource,
        guess_wait: Duration,
        import: Option<DataPath>,
    },
}

impl Place {
    pub fn kind(&self) -> StoreKind {
        match self {
            Self::Directory(_) | Self::DefaultDirectory { .. } => StoreKind::DataDirectory,
            Self::Database { .. } => StoreKind::Postgresql,
        }
    }

    pub fn sharing(&self) -> Sharing {
        match *self {
            Self::Directory(_) | Self::DefaultDirectory { .. } => Sharing::Private,
            Self::Database { guess_wait, .. } => Sharing::Shared { guess_wait },
        }
    }
}

/// Opens or creates the store, and reads what podherd starts with.
pub async fn open(
    settings: &StoreSettings,
    scope: &Scope,
    now: Timestamp,
) -> Result<(Arc<dyn Store>, Contents), StoreError> {
    match &settings.place {
        Place::Directory(path) => {
            let (directory, contents) = DataDirectory::open(path.clone(), scope.clone(), settings.history, now).await?;
            Ok((Arc::new(directory), contents))
        }
        Place::DefaultDirectory { path, server } => {
            let opening = async {
                let path = path.in_folder(scope.identity.as_ref().unwrap_or(server))?;
                DataDirectory::open(path, scope.clone(), settings.history, now).await
            };
            let (directory, contents) =
                opening.await.map_err(|error| StoreError::permanent(format!("{error}; {WAYS_ON}")))?;
            Ok((Arc::new(directory), contents))
        }
        Place::Database { url, import, .. } => {
            let postgres = Postgres::open(url, scope, settings.retention, settings.history).await?;
            if let Some(path) = import {
                postgres.import(path).await?;
            }
            let contents = postgres.load(now).await?;
            Ok((Arc::new(postgres), contents))
        }
    }
}
