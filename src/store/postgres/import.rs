//! Copying a data directory into the database, once. The files are only read.

use std::{path::Path, sync::Arc};

use ring::digest;

use super::{
    Postgres, TIMEOUT,
    pool::{Access, query},
    spans,
    write::Writer,
    write_timeout,
};
use crate::{
    api::TaskState,
    engine::{Positions, Row, StoredRow},
    search::Coverage,
    store::{
        directory::{DataFile, DataPath, HistoryFile, TailFile, blocking},
        interface::{Contents, StoreError, TailStore},
        row,
    },
    work::Kind,
};

/// Other replicas' verdicts wait while a transaction writes, so an import writes in small ones.
const ROWS_PER_TRANSACTION: usize = 1000;
/// The `writer` of imported rows, in place of a replica's ID.
const FROM_A_FILE: i64 = 0;

const WITHDRAW_IMPORTED: &str =
    "UPDATE podherd_tasks SET verdict = NULL WHERE cluster = $1 AND uid = ANY($2) AND writer = $3";

impl Postgres {
    pub async fn import(&self, file: &DataPath) -> Result<(), StoreError> {
        let file = file.clone();
        let scope = self.scope.clone();
        let found = blocking(move || {
            let path = file.under_earlier_name(&scope).unwrap_or(file.path);
            if !path.exists() {
                return Ok(None);
            }
            let (contents, coverage) = DataFile::read(&path, scope.identity.as_deref())?;
            Ok(Some((contents, coverage, path)))
        });
        let Some((contents, mut coverage, path)) = found.await? else { return Ok(()) };
        let fingerprint = fingerprint(&contents);
        if self.was_imported(&fingerprint).await? {
            tracing::info!(cluster = self.scope.cluster, file = ?path, "the data file was imported before, and is not used");
            return Ok(());
        }

        let mut count =
            self.import_history(&HistoryFile::path_beside(&path), &contents.positions, &mut coverage).await?;
        for tasks in contents.tasks.chunks(ROWS_PER_TRANSACTION) {
            self.import_tasks(tasks, &contents.positions).await?;
            count += tasks.len();
        }
        self.import_tails(&path).await?;
        self.finish_import(&fingerprint, &contents, &coverage).await?;
        tracing::info!(cluster = self.scope.cluster, file = ?path, tasks = count, "imported the data file");
        Ok(())
    }

    /// Adds to `coverage` what the history lacks.
    async fn import_history(
        &self,
        path: &Path,
        positions: &Positions,
        coverage: &mut Coverage,
    ) -> Result<usize, StoreError> {
        if !path.exists() {
            coverage.merge(&coverage.losses_without_history());
            return Ok(0);
        }
        let path = path.to_owned();
        let history = Arc::new(blocking(move || HistoryFile::open_to_read(&path)).await?);
        let mut count = 0;
        for kind in [Kind::Task, Kind::Job] {
            let mut last_uid = String::new();
            loop {
                let history = history.clone();
                let page = blocking(move || history.page_after(kind, &last_uid)).await?;
                let Some((last, _)) = page.last() else { break };
                last_uid = last.uid.to_string();
                self.import_tasks(&page, positions).await?;
                count += page.len();
            }
        }
        coverage.merge(&blocking(move || history.dropped()).await?);
        Ok(count)
    }

    /// A true ending takes the place of another file's guess. The replicas of the two files have already shown
    /// different verdicts, so none of them goes back on its word. What was first given on this database stays.
    async fn import_tasks(&self, tasks: &[StoredRow], positions: &Positions) -> Result<(), StoreError> {
        let rows = Vec::from_iter(tasks.iter().cloned().map(row::of));
        let rows: Vec<&Row> = rows.iter().collect();
        let writer = Writer { cluster: self.cluster(), id: FROM_A_FILE, positions };
        let knows_better = |winner: &&StoredRow| {
            is_guess(winner) && tasks.iter().any(|ours| ours.0.uid == winner.0.uid && !is_guess(ours))
        };
        let write = self.run(&self.commits, Access::Write(write_timeout(&rows)), async |mut transaction| {
            let (mut winners, _) = writer.write_rows(&mut transaction, &rows).await?;
            let guesses = Vec::from_iter(winners.iter().filter(knows_better).map(|(guess, _)| guess.uid.to_string()));
            if !guesses.is_empty() {
                let withdraw = query(WITHDRAW_IMPORTED).bind(writer.cluster).bind(guesses).bind(FROM_A_FILE);
                withdraw.execute(&mut *transaction).await?;
                winners = writer.write_rows(&mut transaction, &rows).await?.0;
            }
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

    async fn import_tails(&self, data_file: &Path) -> Result<(), StoreError> {
        let data_file = data_file.to_owned();
        let tails = blocking(move || TailFile::open_to_read(&data_file)).await?;
        for item in tails.list().await? {
            if let Some(tail) = tails.get(&item.uid).await? {
                self.put(item, tail).await?;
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

    async fn finish_import(
        &self,
        fingerprint: &[u8],
        contents: &Contents,
        coverage: &Coverage,
    ) -> Result<(), StoreError> {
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
            spans::write(connection, cluster, coverage).await?;
            let note = query("INSERT INTO podherd_imports VALUES ($1, $2) ON CONFLICT DO NOTHING");
            note.bind(cluster).bind(fingerprint).execute(connection).await?;
            transaction.commit().await
        })
        .await
    }
}

fn is_guess((snapshot, evidence): &StoredRow) -> bool {
    snapshot.state == TaskState::Lost || evidence.is_guess()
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
