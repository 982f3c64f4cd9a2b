//! Copying a data directory's tasks into the database, once. The files are only read.

use std::{path::Path, sync::Arc};

use ring::digest;

use super::{
    Postgres, TIMEOUT,
    pool::{Access, query},
    write::Writer,
    write_timeout,
};
use crate::{
    engine::{Positions, Row, StoredRow},
    store::{
        directory::{DataFile, DataPath, HistoryFile, blocking},
        interface::{Contents, StoreError},
        row,
    },
    work::Kind,
};

/// Other replicas' verdicts wait while a transaction writes, so an import writes in small ones.
const ROWS_PER_TRANSACTION: usize = 1000;

impl Postgres {
    pub async fn import(&self, file: &DataPath) -> Result<(), StoreError> {
        let file = file.clone();
        let scope = self.scope.clone();
        let found = blocking(move || {
            let path = file.under_earlier_name(&scope).unwrap_or(file.path);
            if !path.exists() {
                return Ok(None);
            }
            Ok(Some((DataFile::read(&path, scope.identity.as_deref())?, path)))
        });
        let Some((contents, path)) = found.await? else { return Ok(()) };
        let fingerprint = fingerprint(&contents);
        if self.was_imported(&fingerprint).await? {
            tracing::info!(cluster = self.scope.cluster, file = ?path, "the data file was imported before, and is not used");
            return Ok(());
        }

        let mut count = self.import_history(&HistoryFile::path_beside(&path), &contents.positions).await?;
        for tasks in contents.tasks.chunks(ROWS_PER_TRANSACTION) {
            self.import_tasks(tasks, &contents.positions).await?;
            count += tasks.len();
        }
        self.finish_import(&fingerprint, &contents).await?;
        tracing::info!(cluster = self.scope.cluster, file = ?path, tasks = count, "imported the data file");
        Ok(())
    }

    async fn import_history(&self, path: &Path, positions: &Positions) -> Result<usize, StoreError> {
        if !path.exists() {
            return Ok(0);
        }
        let path = path.to_owned();
        let history = Arc::new(blocking(move || HistoryFile::open_to_read(&path)).await?);
        let mut count = 0;
        let mut last_uid = String::new();
        loop {
            let history = history.clone();
            let page = blocking(move || history.page_after(&last_uid)).await?;
            let Some((last, _)) = page.last() else { return Ok(count) };
            last_uid = last.uid.to_string();
            self.import_tasks(&page, positions).await?;
            count += page.len();
        }
    }

    async fn import_tasks(&self, tasks: &[StoredRow], positions: &Positions) -> Result<(), StoreError> {
        let rows = Vec::from_iter(tasks.iter().cloned().map(row::of));
        let rows: Vec<&Row> = rows.iter().collect();
        let writer = Writer { cluster: self.cluster(), id: self.id, positions };
        let write = self.run(&self.commits, Access::Write(write_timeout(&rows)), async |mut transaction| {
            let (winners, _) = writer.write_rows(&mut transaction, &rows).await?;
            transaction.commit().await?;
            Ok(winners)
        });
        for (winner, _) in write.await? {
            // Verdicts that differ only in their details are common, and of no interest.
            let Some((ours, _)) = tasks.iter().find(|(ours, _)| ours.uid == winner.uid) else { continue };
            if ours.state != winner.state {
                tracing::warn!(
                    cluster = self.scope.cluster,
                    namespace = &*ours.namespace,
                    pod = &*ours.name,
                    uid = &*ours.uid,
                    in_file = ours.state.label(),
                    in_database = winner.state.label(),
                    "the database has another verdict than the data file, and keeps it"
                );
            }
        }
        Ok(())
    }

    async fn was_imported(&self, fingerprint: &[u8]) -> Result<bool, StoreError> {
        self.run(&self.commits, Access::Read(TIMEOUT), async |mut transaction| {
            let find = query("SELECT 1 FROM podherd_imports WHERE cluster = $1 AND fingerprint = $2");
            let found = find.bind(self.cluster()).bind(fingerprint).fetch_optional(&mut *transaction).await?;
            transaction.commit().await?;
            Ok(found.is_some())
        })
        .await
    }

    async fn finish_import(&self, fingerprint: &[u8], contents: &Contents) -> Result<(), StoreError> {
        let cluster = self.cluster();
        self.run(&self.commits, Access::Write(TIMEOUT), async |mut transaction| {
            let connection = &mut *transaction;
            // A database that is in use has newer positions than any file.
            let any_position = query("SELECT 1 FROM podherd_positions WHERE cluster = $1 LIMIT 1").bind(cluster);
            if any_position.fetch_optional(&mut *connection).await?.is_none() {
                let writer = Writer { cluster, id: self.id, positions: &contents.positions };
                writer.write_positions(connection, Kind::Task, &contents.positions).await?;
                writer.write_positions(connection, Kind::Job, &contents.job_positions).await?;
            }
            let note = query("INSERT INTO podherd_imports VALUES ($1, $2) ON CONFLICT DO NOTHING");
            note.bind(cluster).bind(fingerprint).execute(connection).await?;
            transaction.commit().await
        })
        .await
    }
}

/// Tells a file from another replica's, and from itself after further use.
fn fingerprint(contents: &Contents) -> Vec<u8> {
    let mut digest = digest::Context::new(&digest::SHA256);
    for version in contents.positions.values() {
        digest.update(version.0.as_bytes());
    }
    for (task, _) in &contents.tasks {
        digest.update(task.uid.as_bytes());
        digest.update(task.state.label().as_bytes());
    }
    digest.finish().as_ref().to_vec()
}
