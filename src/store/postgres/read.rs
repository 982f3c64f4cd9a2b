//! Reading what a replica starts with, and what others have committed since.

use futures::TryStreamExt;
use jiff::Timestamp;
use sqlx::{PgConnection, Row, postgres::PgRow};

use super::pool::{Failure, query, seconds};
use crate::{
    engine::StoredRow,
    model::{Version, time},
    store::{
        interface::{Contents, News},
        row,
        share::fair_share,
    },
    work::{Kind, Retention},
};

const NEWS_PER_PAGE: usize = 200;

const SELECT_PRESENT: &str = "
    SELECT task, evidence, is_job FROM podherd_tasks
    WHERE cluster = $1 AND (cardinality($2::text[]) = 0 OR namespace = ANY($2)) AND gone_at IS NULL";

const SELECT_ENDED: &str = "
    SELECT task, evidence, is_job FROM podherd_tasks WHERE cluster = $1 AND uid = $2 AND is_job = $3 AND verdict IS NOT NULL";

const SELECT_RETAINED_USAGE: &str = "
    SELECT count(*), sum(bytes), namespace FROM podherd_tasks
    WHERE cluster = $1 AND (cardinality($2::text[]) = 0 OR namespace = ANY($2))
        AND gone_at > to_timestamp($3) AND is_job = $4
    GROUP BY namespace";

/// The newest rows of each namespace in `$2`: at most `$5`, and of those one more than fit in `$6` bytes. It reads no
/// further, however many rows are within the retention's age.
const SELECT_RETAINED: &str = "
    SELECT task, evidence, is_job FROM unnest($2::text[]) AS namespaces (name), LATERAL (
        SELECT task, evidence, is_job, sum(bytes) OVER newest_first - bytes AS bytes_before FROM podherd_tasks
        WHERE cluster = $1 AND namespace = name AND gone_at > to_timestamp($3) AND is_job = $4
        WINDOW newest_first AS (ORDER BY gone_at DESC, uid DESC ROWS UNBOUNDED PRECEDING)
        ORDER BY gone_at DESC, uid DESC LIMIT $5
    ) AS newest WHERE bytes_before <= $6";

/// The cluster's revision, the time, and when the newest verdict up to revision `$3` was written.
const SELECT_MILESTONE: &str = "
    SELECT revision, extract(epoch FROM clock_timestamp())::float8, (
        SELECT extract(epoch FROM written_at)::float8 FROM podherd_tasks
        WHERE cluster = $1 AND verdict IS NOT NULL AND revision <= $3 ORDER BY revision DESC LIMIT 1)
    FROM podherd_clusters JOIN podherd_cluster_names ON cluster = id WHERE id = $1 AND name = $2";

const SELECT_LAST_KEPT_REVISION: &str = "
    SELECT revision FROM podherd_tasks
    WHERE cluster = $1 AND verdict IS NOT NULL AND revision <= $2 AND extract(epoch FROM written_at)::float8 <= $3
    ORDER BY revision DESC LIMIT 1";

/// The reader's own rows and those of other namespaces come without their bytes, so that the cursor passes them.
const SELECT_NEWS: &str = "
    SELECT CASE WHEN is_news THEN task END, CASE WHEN is_news THEN evidence END, is_job, is_news, revision, uid
    FROM podherd_tasks,
        LATERAL (SELECT writer <> $3 AND (cardinality($2::text[]) = 0 OR namespace = ANY($2))) AS row (is_news)
    WHERE cluster = $1 AND verdict IS NOT NULL AND (revision, uid) > ($4, $5)
    ORDER BY revision, uid LIMIT $6";

/// The last row that was read, in the order in which rows are committed.
#[derive(Clone, Default)]
pub struct Cursor {
    pub revision: i64,
    uid: String,
}

impl Cursor {
    /// Before the first row of the write after `revision`.
    pub fn after(revision: i64) -> Self {
        Self { revision: revision + 1, uid: String::new() }
    }
}

/// A revision that the database had reached, and a time, in seconds by its own clock, at which it had.
#[derive(Clone, Copy, Default)]
pub struct Milestone {
    pub revision: i64,
    pub time: f64,
}

/// Who reads.
pub struct Reader<'a> {
    pub cluster: i32,
    pub cluster_name: &'a str,
    pub id: i64,
    /// Empty means all.
    pub namespaces: &'a [String],
}

impl Reader<'_> {
    /// The tasks whose pod is there or that are retained. Call it in a transaction that sees one moment's state.
    pub async fn load(
        &self,
        connection: &mut PgConnection,
        retention: Retention,
        now: Timestamp,
    ) -> Result<Contents, Failure> {
        let mut contents = Contents::default();
        let positions =
            query("SELECT namespace, version, is_job FROM podherd_positions WHERE cluster = $1").bind(self.cluster);
        for row in positions.fetch_all(&mut *connection).await? {
            let positions = if row.try_get(2)? { &mut contents.job_positions } else { &mut contents.positions };
            positions.insert(row.try_get(0)?, Version(row.try_get::<&str, _>(1)?.into()));
        }

        let mut present = query(SELECT_PRESENT).bind(self.cluster).bind(self.namespaces).fetch(&mut *connection);
        while let Some(row) = present.try_next().await? {
            contents.tasks.push(decode(&row)?);
        }
        drop(present);

        let since = seconds(time::before(now, retention.age));
        for is_job in [false, true] {
            let select = |sql, namespaces: &[String]| {
                query(sql).bind(self.cluster).bind(namespaces.to_vec()).bind(since).bind(is_job)
            };
            let usage = select(SELECT_RETAINED_USAGE, self.namespaces).fetch_all(&mut *connection).await?;
            let rows = share_of(&usage, 0, retention.max_count)?;
            let bytes = share_of(&usage, 1, retention.max_bytes)?;
            let namespaces: Vec<String> = usage.iter().map(|row| row.try_get(2)).collect::<Result<_, _>>()?;
            // One row more, since shares are rounded down, and so the engine may have room for it.
            let select = select(SELECT_RETAINED, &namespaces).bind(rows.saturating_add(1)).bind(bytes);
            let mut retained = select.fetch(&mut *connection);
            while let Some(row) = retained.try_next().await? {
                contents.tasks.push(decode(&row)?);
            }
        }
        Ok(contents)
    }

    /// Where the database stands now, and whether it has lost commits since `last`.
    ///
    /// A lower revision shows a loss. But others may have raised it again by now, and then a revision that had been
    /// reached by `last.time` has a verdict that was written later.
    pub async fn milestone(
        &self,
        connection: &mut PgConnection,
        last: Milestone,
    ) -> Result<(Milestone, bool), Failure> {
        let select = query(SELECT_MILESTONE).bind(self.cluster).bind(self.cluster_name).bind(last.revision);
        let row = select.fetch_one(connection).await?;
        let revision: i64 = row.try_get(0)?;
        let now: f64 = row.try_get(1)?;
        let written = row.try_get::<Option<f64>, _>(2)?.unwrap_or_default();
        // The time never goes back, so that a clock which does is not taken for one loss after another.
        let time = now.max(written).max(last.time);
        Ok((Milestone { revision, time }, revision < last.revision || written > last.time))
    }

    /// After a loss of commits: the revision of the newest verdict that is still as it was at `last`.
    pub async fn last_kept_revision(&self, connection: &mut PgConnection, last: Milestone) -> Result<i64, Failure> {
        let select = query(SELECT_LAST_KEPT_REVISION).bind(self.cluster).bind(last.revision).bind(last.time);
        Ok(select.fetch_optional(connection).await?.map_or(Ok(0), |row| row.try_get(0))?)
    }

    /// The next verdicts of other replicas after `cursor`, which it advances.
    pub async fn news(&self, connection: &mut PgConnection, cursor: &mut Cursor) -> Result<News, Failure> {
        let rows = query(SELECT_NEWS)
            .bind(self.cluster)
            .bind(self.namespaces)
            .bind(self.id)
            .bind(cursor.revision)
            .bind(&cursor.uid)
            .bind(NEWS_PER_PAGE as i64)
            .fetch_all(connection)
            .await?;
        let mut news = News { tasks: Vec::new(), has_more: rows.len() == NEWS_PER_PAGE, has_lost_commits: false };
        for row in &rows {
            if row.try_get(3)? {
                news.tasks.push(decode(row)?);
            }
        }
        if let Some(last) = rows.last() {
            *cursor = Cursor { revision: last.try_get(4)?, uid: last.try_get(5)? };
        }
        Ok(news)
    }

    pub async fn ended(
        &self,
        connection: &mut PgConnection,
        kind: Kind,
        uid: &str,
    ) -> Result<Option<StoredRow>, Failure> {
        let find = query(SELECT_ENDED).bind(self.cluster).bind(uid).bind(kind == Kind::Job);
        find.fetch_optional(connection).await?.as_ref().map(decode).transpose()
    }
}

/// Each namespace's share of `limit`, given what each uses in one column.
fn share_of(usage: &[PgRow], column: usize, limit: usize) -> Result<i64, Failure> {
    let used: Vec<i64> = usage.iter().map(|row| row.try_get(column)).collect::<Result<_, _>>()?;
    Ok(fair_share(used.into_iter().map(i64::unsigned_abs), limit as u64).try_into().unwrap_or(i64::MAX))
}

/// Reads a row that begins with `task`, `evidence` and `is_job`.
pub fn decode(row: &PgRow) -> Result<StoredRow, Failure> {
    let kind = if row.try_get(2)? { Kind::Job } else { Kind::Task };
    row::decode(kind, row.try_get(0)?, row.try_get(1)?)
        .map_err(|error| Failure::Unusable(format!("a row of podherd_tasks is damaged: {error}")))
}
