//! Removing the history that is past its limits.
//!
//! Installs with different limits can share a database, so each applies its own only to the namespaces that it watches.
//! Ages go by the database's clock, since one replica's can be wrong.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;
use sqlx::{PgConnection, Row, postgres::PgRow};

use super::pool::{Failure, query, seconds};
use crate::{
    model::time,
    store::{interface::HistoryLimits, share::fair_share},
    work::Retention,
};

/// What no install's limits apply to is kept this long.
pub const ABANDONED_AFTER: Duration = Duration::from_secs(90 * 24 * 3600);

/// With the cluster's ID, the advisory lock that lets one replica prune at a time.
const PRUNE_LOCK: i32 = 0x706f_6468;

const DELETE_OLD: &str = "
    DELETE FROM podherd_tasks WHERE cluster = $1 AND (cardinality($2::text[]) = 0 OR namespace = ANY($2))
        AND gone_at < to_timestamp($3) AND ended_at < to_timestamp($4)";

/// The rows and tails from before `$3` of other namespaces than `$2`, where no watch has moved on since then either.
const DELETE_ABANDONED: &str = "
    WITH watched AS (
        SELECT namespace FROM podherd_positions WHERE cluster = $1 AND written_at >= to_timestamp($3)
        UNION SELECT unnest($2::text[])
    ), tails AS (
        DELETE FROM podherd_log_tails AS stored WHERE cluster = $1 AND kept_ms < $3 * 1000
            AND NOT EXISTS (SELECT FROM watched WHERE watched.namespace IN ('', stored.namespace))
    )
    DELETE FROM podherd_tasks AS stored WHERE cluster = $1 AND gone_at < to_timestamp($3)
        AND NOT EXISTS (SELECT FROM watched WHERE watched.namespace IN ('', stored.namespace))";

const SELECT_USAGE: &str = "
    SELECT namespace, sum(bytes) FROM podherd_tasks
    WHERE cluster = $1 AND (cardinality($2::text[]) = 0 OR namespace = ANY($2)) AND gone_at IS NOT NULL GROUP BY namespace";

const SELECT_RECENT_USAGE: &str = "
    SELECT namespace, sum(bytes) FROM podherd_tasks
    WHERE cluster = $1 AND (cardinality($2::text[]) = 0 OR namespace = ANY($2)) AND gone_at >= to_timestamp($3)
    GROUP BY namespace";

/// Deletes a namespace's oldest tasks, until that has freed `$3` bytes. Those whose pod went since `$4` come last.
const DELETE_OLDEST: &str = "
    DELETE FROM podherd_tasks WHERE cluster = $1 AND uid IN (
        SELECT uid FROM (
            SELECT uid, sum(bytes) OVER (ORDER BY gone_at >= to_timestamp($4), ended_at, uid) - bytes AS bytes_before
            FROM podherd_tasks WHERE cluster = $1 AND namespace = $2 AND gone_at IS NOT NULL
        ) AS oldest_first WHERE bytes_before < $3)";

/// Bytes, by namespace.
type Usage = HashMap<String, u64>;

/// Call it in a transaction.
pub async fn prune(
    connection: &mut PgConnection,
    cluster: i32,
    namespaces: &[String],
    limits: HistoryLimits,
    retention: Retention,
) -> Result<(), Failure> {
    let lock = query("SELECT pg_try_advisory_xact_lock($1, $2)").bind(PRUNE_LOCK).bind(cluster);
    if !lock.fetch_one(&mut *connection).await?.try_get::<bool, _>(0)? {
        return Ok(());
    }
    let now = database_time(connection).await?;
    let ended_since = seconds(time::before(now, limits.age));
    let retained_since = seconds(time::before(now, retention.age));
    let scoped = |sql| query(sql).bind(cluster).bind(namespaces);
    scoped(DELETE_OLD).bind(retained_since).bind(ended_since).execute(&mut *connection).await?;
    if !namespaces.is_empty() {
        let age = ABANDONED_AFTER.max(limits.age).max(retention.age);
        scoped(DELETE_ABANDONED).bind(seconds(time::before(now, age))).execute(&mut *connection).await?;
    }

    let all = scoped(SELECT_USAGE).fetch_all(&mut *connection).await?;
    let recent = scoped(SELECT_RECENT_USAGE).bind(retained_since).fetch_all(&mut *connection).await?;
    let history = without_retained(read_usage(&all)?, &read_usage(&recent)?, retention);
    let share = fair_share(history.values().copied(), limits.max_bytes);
    for (namespace, bytes) in history.iter().filter(|(_, bytes)| **bytes > share) {
        let excess = i64::try_from(bytes - share).unwrap_or(i64::MAX);
        let delete = query(DELETE_OLDEST).bind(cluster).bind(namespace).bind(excess).bind(retained_since);
        delete.execute(&mut *connection).await?;
    }
    super::counts::fold(connection, cluster).await?;
    super::spans::prune(connection, cluster).await
}

pub async fn database_time(connection: &mut PgConnection) -> Result<Timestamp, Failure> {
    let row = query("SELECT (extract(epoch FROM now()) * 1000)::int8").fetch_one(connection).await?;
    Timestamp::from_millisecond(row.try_get(0)?)
        .map_err(|error| Failure::Unusable(format!("its clock is wrong: {error}")))
}

fn read_usage(rows: &[PgRow]) -> Result<Usage, Failure> {
    rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get::<i64, _>(1)?.unsigned_abs()))).collect()
}

/// Retained tasks share the table with the history, and have a limit of their own.
fn without_retained(mut all: Usage, recent: &Usage, retention: Retention) -> Usage {
    let share = fair_share(recent.values().copied(), retention.max_bytes as u64);
    for (namespace, bytes) in &mut all {
        let retained = recent.get(namespace).copied().unwrap_or_default().min(share);
        *bytes = bytes.saturating_sub(retained);
    }
    all
}
