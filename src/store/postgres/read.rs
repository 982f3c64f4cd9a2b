//! Reading what a replica starts with, and what others have committed since.

use futures::TryStreamExt;
use jiff::Timestamp;
use sqlx::{PgConnection, Row, postgres::PgRow};

use super::{
    connection::{Failure, query},
    seconds,
};
use crate::{
    engine::StoredTask,
    model::{Version, time},
    store::{Contents, News, row},
    work::{Kind, Retention},
};

const NEWS_PER_PAGE: usize = 200;

const SELECT_PRESENT: &str = "
    SELECT task, evidence, is_job FROM podherd_tasks
    WHERE cluster = $1 AND (cardinality($2::text[]) = 0 OR namespace = ANY($2)) AND gone_at IS NULL";

const SELECT_RETAINED: &str = "
    SELECT task, evidence, is_job FROM podherd_tasks
    WHERE cluster = $1 AND (cardinality($2::text[]) = 0 OR namespace = ANY($2)) AND gone_at > to_timestamp($3)
        AND is_job = $5
    ORDER BY gone_at DESC LIMIT $4";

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

/// Who reads.
pub struct Reader<'a> {
    pub cluster: i32,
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
    ) -> Result<(Contents, Cursor), Failure> {
        let revision = query("SELECT revision FROM podherd_clusters WHERE id = $1").bind(self.cluster);
        let cursor = Cursor::after(revision.fetch_one(&mut *connection).await?.try_get(0)?);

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

        for kind in [Kind::Task, Kind::Job] {
            let mut retained = query(SELECT_RETAINED)
                .bind(self.cluster)
                .bind(self.namespaces)
                .bind(seconds(time::before(now, retention.age)))
                .bind(i64::try_from(retention.max_tasks).unwrap_or(i64::MAX))
                .bind(kind == Kind::Job)
                .fetch(&mut *connection);
            let mut bytes_left = retention.max_bytes;
            while let Some(row) = retained.try_next().await? {
                let bytes = row.try_get::<&[u8], _>(0)?.len();
                if bytes <= bytes_left {
                    bytes_left -= bytes;
                    contents.tasks.push(decode(&row)?);
                }
            }
        }
        Ok((contents, cursor))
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
        let mut news = News { tasks: Vec::new(), has_more: rows.len() == NEWS_PER_PAGE };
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

    pub async fn ended_task(&self, connection: &mut PgConnection, uid: &str) -> Result<Option<StoredTask>, Failure> {
        let find = query(
            "SELECT task, evidence, is_job FROM podherd_tasks WHERE cluster = $1 AND uid = $2 AND ended_at IS NOT NULL",
        );
        find.bind(self.cluster).bind(uid).fetch_optional(connection).await?.as_ref().map(decode).transpose()
    }
}

/// Reads a row that begins with `task`, `evidence` and `is_job`.
pub fn decode(row: &PgRow) -> Result<StoredTask, Failure> {
    let kind = if row.try_get(2)? { Kind::Job } else { Kind::Task };
    row::decode(kind, row.try_get(0)?, row.try_get(1)?)
        .map_err(|error| Failure::Unusable(format!("a row of podherd_tasks is damaged: {error}")))
}
