//! Removing the history that is past its limits.

use std::collections::HashMap;

use jiff::Timestamp;
use sqlx::{PgConnection, Row, postgres::PgRow};

use super::{
    connection::{Failure, query},
    seconds,
};
use crate::{
    model::time,
    store::{HistoryLimits, room},
    work::Retention,
};

/// With the cluster's ID, the advisory lock that lets one replica prune at a time.
const PRUNE_LOCK: i32 = 0x706f_6468;

const DELETE_OLD: &str =
    "DELETE FROM podherd_tasks WHERE cluster = $1 AND ended_at < to_timestamp($2) AND gone_at < to_timestamp($3)";

/// Jobs are retained, and have no history.
const DELETE_OLD_JOBS: &str = "DELETE FROM podherd_tasks WHERE cluster = $1 AND is_job AND gone_at < to_timestamp($2)";

const SELECT_USAGE: &str =
    "SELECT namespace, sum(bytes) FROM podherd_tasks WHERE cluster = $1 AND gone_at IS NOT NULL GROUP BY namespace";

const SELECT_RECENT_USAGE: &str = "
    SELECT namespace, sum(bytes) FROM podherd_tasks
    WHERE cluster = $1 AND gone_at >= to_timestamp($2) GROUP BY namespace";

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
    limits: HistoryLimits,
    retention: Retention,
    now: Timestamp,
) -> Result<(), Failure> {
    let lock = query("SELECT pg_try_advisory_xact_lock($1, $2)").bind(PRUNE_LOCK).bind(cluster);
    if !lock.fetch_one(&mut *connection).await?.try_get::<bool, _>(0)? {
        return Ok(());
    }
    let ended_since = seconds(time::before(now, limits.age));
    let retained_since = seconds(time::before(now, retention.age));
    query(DELETE_OLD).bind(cluster).bind(ended_since).bind(retained_since).execute(&mut *connection).await?;
    query(DELETE_OLD_JOBS).bind(cluster).bind(retained_since).execute(&mut *connection).await?;

    let all = query(SELECT_USAGE).bind(cluster).fetch_all(&mut *connection).await?;
    let recent = query(SELECT_RECENT_USAGE).bind(cluster).bind(retained_since).fetch_all(&mut *connection).await?;
    let history = without_retained(read_usage(&all)?, &read_usage(&recent)?, retention);
    let share = room::fair_share(history.values().copied(), limits.max_bytes);
    for (namespace, bytes) in history.iter().filter(|(_, bytes)| **bytes > share) {
        let excess = i64::try_from(bytes - share).unwrap_or(i64::MAX);
        let delete = query(DELETE_OLDEST).bind(cluster).bind(namespace).bind(excess).bind(retained_since);
        delete.execute(&mut *connection).await?;
    }
    Ok(())
}

fn read_usage(rows: &[PgRow]) -> Result<Usage, Failure> {
    rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get::<i64, _>(1)?.unsigned_abs()))).collect()
}

/// Retained tasks share the table with the history, and have a limit of their own.
fn without_retained(mut all: Usage, recent: &Usage, retention: Retention) -> Usage {
    let share = room::fair_share(recent.values().copied(), retention.max_bytes as u64);
    for (namespace, bytes) in &mut all {
        let retained = recent.get(namespace).copied().unwrap_or_default().min(share);
        *bytes = bytes.saturating_sub(retained);
    }
    all
}
