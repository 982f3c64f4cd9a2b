//! What the count of final failures reads from the database.

use std::{borrow::Cow, collections::BTreeMap};

use foldhash::HashSet;
use futures::TryStreamExt;
use sqlx::{PgConnection, QueryBuilder, Row, postgres::PgRow};

use super::{
    pool::{Failure, query, storable},
    search::{SUCCEEDED, end_column, push_matching_tasks},
};
use crate::{
    api::{Fault, TaskState},
    model::Pairs,
    search::{Criteria, Doubts, Facts, PossibleRetry, Sieve},
    work::{Lineage, Standing},
};

const SELECT_RETRIED: &str = "
    SELECT place FROM unnest($2::int8[], $3::int8[], $4::int8[], $5::int8[]) WITH ORDINALITY
        AS asked (slot, created, ended, created_by, place),
    LATERAL (
        SELECT FROM podherd_tasks AS next
        WHERE cluster = $1 AND next.slot = asked.slot AND created_ms BETWEEN created AND created_by
            AND (created_ms, coalesce(end_ms, job_end_ms), state = $6) > (created, ended, false)
        LIMIT 1) AS retry";

pub async fn sift(
    connection: &mut PgConnection,
    cluster: i32,
    criteria: &Criteria,
    sieve: &mut Sieve,
) -> Result<(), Failure> {
    let end = end_column(criteria.kind);
    let labels_and_key = if sieve.reads_labels_or_names() { "labels::text, key" } else { "NULL::text, NULL::text" };
    let mut sql = QueryBuilder::new(format!(
        "SELECT {labels_and_key}, uid, namespace, profile, node, zone, workload, cron_job, condition_reason, reason, \
         state, fault, {end}, run_ms, cpu_ms, gpu_ms, run, slot, standing, created_ms, related"
    ));
    push_matching_tasks(&mut sql, cluster, criteria);
    let mut rows = sql.build().persistent(false).fetch(connection);
    while let Some(row) = rows.try_next().await? {
        add(&row, criteria, sieve)?;
    }
    Ok(())
}

fn add(row: &PgRow, criteria: &Criteria, sieve: &mut Sieve) -> Result<(), sqlx::Error> {
    let text = |column: usize| row.try_get::<Option<&str>, _>(column).map(Option::unwrap_or_default);
    let number = |column: usize| row.try_get::<Option<i64>, _>(column).map(Option::unwrap_or_default);
    let labels: BTreeMap<String, String> = match text(0)? {
        "" => BTreeMap::new(),
        json => serde_json::from_str(json).map_err(|error| sqlx::Error::Decode(error.into()))?,
    };
    let facts = Facts {
        labels: Cow::Owned(Pairs::from_iter(labels.iter().map(|(key, value)| (&**key, &**value)))),
        key: text(1)?,
        uid: text(2)?,
        namespace: text(3)?,
        profile: text(4)?,
        node: text(5)?,
        zone: text(6)?.into(),
        workload: text(7)?.into(),
        cron_job: text(8)?,
        condition_reason: text(9)?.into(),
        reason: text(10)?.into(),
        state: TaskState::try_from(row.try_get::<i32, _>(11)?).unwrap_or_default(),
        fault: Fault::try_from(row.try_get::<i32, _>(12)?).unwrap_or_default(),
        time: number(13)?,
        run_time: number(14)?,
        cpu_time: number(15)?,
        gpu_time: number(16)?,
        pod_name: "",
        is_stuck: false,
    };
    let standing: Option<i16> = row.try_get(19)?;
    let lineage = Lineage {
        run: row.try_get(17)?,
        slot: row.try_get(18)?,
        standing: standing.and_then(|number| Standing::from_repr(number as u8)).unwrap_or_default(),
        created: number(20)?,
        related: text(21)?.into(),
    };
    sieve.add(criteria.kind, &facts, lineage);
    Ok(())
}

pub async fn settle(connection: &mut PgConnection, cluster: i32, doubts: &mut Doubts) -> Result<(), Failure> {
    let select = query("SELECT uid FROM podherd_tasks WHERE cluster = $1 AND uid = ANY($2) AND is_job").bind(cluster);
    let jobs = Vec::from_iter(doubts.jobs.iter().map(|uid| storable(uid)));
    for known in select.bind(jobs).fetch_all(&mut *connection).await? {
        doubts.jobs.remove(known.try_get::<&str, _>(0)?);
    }

    let column = |read: fn(&PossibleRetry) -> i64| Vec::from_iter(doubts.retries.iter().map(read));
    let select = query(SELECT_RETRIED).bind(cluster).bind(column(|it| it.slot));
    let select = select.bind(column(|it| it.after.0)).bind(column(|it| it.after.1)).bind(column(|it| it.created_by));
    let rows = select.bind(SUCCEEDED).fetch_all(connection).await?;
    let retried: HashSet<i64> = rows.iter().map(|row| row.try_get(0)).collect::<Result<_, _>>()?;
    let mut places = 1..;
    doubts.retries.retain(|_| places.next().is_some_and(|place| !retried.contains(&place)));
    Ok(())
}
