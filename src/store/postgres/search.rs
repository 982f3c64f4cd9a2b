//! Searches, as SQL. They must give what `search` gives for the same tasks.
//!
//! Every value is bound. Only fixed text goes into a statement.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use sqlx::{PgConnection, Postgres, QueryBuilder, postgres::PgRow};

use super::{
    pool::{Failure, storable},
    read::decode,
};
use crate::{
    api::TaskState,
    engine::StoredRow,
    model::{Requirement, Test, Text},
    search::{Criteria, Order, Page},
    work::{Kind, Snapshot},
};

pub const SUCCEEDED: i32 = TaskState::Succeeded as i32;

/// Rows have no time of creation, so the newest of many namesakes is looked for among this many that ended last.
const NAMESAKES_TO_COMPARE: i64 = 16;

pub type SqlBuilder = QueryBuilder<Postgres>;

pub async fn page(
    connection: &mut PgConnection,
    cluster: i32,
    criteria: &Criteria,
    page: &Page,
) -> Result<Vec<StoredRow>, Failure> {
    let (follows, direction) = if page.order == Order::NewestFirst { ("<", "DESC") } else { (">", "ASC") };
    let end = end_column(criteria.kind);
    let order = format!("ORDER BY {end} {direction}, uid {direction}");
    // The page ends one task after `max_bytes` is passed, so that the caller sees that more follow.
    let mut sql = SqlBuilder::new(format!(
        "SELECT task, evidence, is_job FROM (\
            SELECT *, sum(bytes) OVER ({order} ROWS BETWEEN UNBOUNDED PRECEDING AND 2 PRECEDING) AS earlier_bytes FROM (\
                SELECT task, evidence, is_job, bytes, {end}, uid"
    ));
    push_matching_tasks(&mut sql, cluster, criteria);
    if let Some(last) = &page.after {
        sql.push(format_args!(" AND ({end}, uid) {follows} (")).push_bind(last.time);
        sql.push(", ").push_bind(storable(&last.uid)).push(")");
    }
    sql.push(format_args!(" {order} LIMIT ")).push_bind(page.limit as i64);
    sql.push(") AS first) AS sized WHERE coalesce(earlier_bytes, 0) <= ").push_bind(page.max_bytes as i64);
    sql.push(format_args!(" {order}"));
    fetch(connection, sql).await?.iter().map(decode).collect()
}

/// As `Store::newest_in_history`.
pub async fn newest(
    connection: &mut PgConnection,
    cluster: i32,
    criteria: &Criteria,
) -> Result<Vec<Arc<Snapshot>>, Failure> {
    let is_by_key = !criteria.keys.is_empty();
    let column = if is_by_key { "key" } else { "pod_name" };
    let end = end_column(criteria.kind);
    let mut sql = SqlBuilder::new(format!(
        "SELECT task, evidence, is_job FROM podherd_tasks JOIN (\
            SELECT cluster, uid, row_number() OVER (PARTITION BY namespace, profile, {column} ORDER BY {end} DESC) AS place"
    ));
    push_matching_tasks(&mut sql, cluster, criteria);
    sql.push(format_args!(") AS ranked USING (cluster, uid) WHERE place <= {NAMESAKES_TO_COMPARE} ORDER BY place"));

    let mut newest = BTreeMap::new();
    for row in fetch(connection, sql).await? {
        let (found, _) = decode(&row)?;
        let alias = if is_by_key { &found.key } else { &found.name };
        let kept = newest.entry([alias, &found.namespace, &found.profile].map(Text::clone)).or_insert(found.clone());
        if found.recency() > kept.recency() {
            *kept = found;
        }
    }
    Ok(newest.into_values().collect())
}

/// The column that only the ended rows of this kind have.
pub fn end_column(kind: Kind) -> &'static str {
    match kind {
        Kind::Task => "end_ms",
        Kind::Job => "job_end_ms",
    }
}

pub async fn fetch(connection: &mut PgConnection, mut sql: SqlBuilder) -> Result<Vec<PgRow>, Failure> {
    Ok(sql.build().persistent(false).fetch_all(connection).await?)
}

/// Appends `FROM` and `WHERE`.
pub fn push_matching_tasks(sql: &mut SqlBuilder, cluster: i32, criteria: &Criteria) {
    push_matching_rows(sql, "podherd_tasks", cluster, criteria);
}

/// The same for any table that has the columns which `criteria` read.
pub fn push_matching_rows(sql: &mut SqlBuilder, table: &'static str, cluster: i32, criteria: &Criteria) {
    let ended = criteria.ended.clone().unwrap_or(i64::MIN..i64::MAX);
    sql.push(format_args!(" FROM {table} WHERE cluster = ")).push_bind(cluster);
    let end = end_column(criteria.kind);
    sql.push(format_args!(" AND {end} >= ")).push_bind(ended.start);
    sql.push(format_args!(" AND {end} < ")).push_bind(ended.end);
    if !criteria.allows_successes() {
        // This is the condition of a partial index, so its value can't be bound.
        sql.push(format_args!(" AND state <> {SUCCEEDED}"));
    }
    if criteria.is_stuck == Some(true) {
        sql.push(" AND false");
    }
    let numbers: [(&str, Vec<i32>); 2] = [
        ("state", criteria.states.iter().map(|state| (*state).into()).collect()),
        ("fault", criteria.faults.iter().map(|fault| (*fault).into()).collect()),
    ];
    for (column, allowed) in numbers.into_iter().filter(|(_, allowed)| !allowed.is_empty()) {
        sql.push(format_args!(" AND {column} = ANY(")).push_bind(allowed).push(")");
    }
    let texts: [(&str, &BTreeSet<Text>); 7] = [
        ("namespace", &criteria.namespaces),
        ("pod_name", &criteria.pod_names),
        ("profile", &criteria.profiles),
        ("key", &criteria.keys),
        ("node", &criteria.nodes),
        ("workload", &criteria.workloads),
        ("cron_job", &criteria.cron_jobs),
    ];
    for (column, allowed) in texts.into_iter().filter(|(_, allowed)| !allowed.is_empty()) {
        sql.push(format_args!(" AND {column} = ANY(")).push_bind(all_storable(allowed)).push(")");
    }
    if !criteria.keys.is_empty() {
        // This is what the index has.
        let starts = all_storable(&criteria.keys).into_iter().map(|key| String::from_iter(key.chars().take(256)));
        sql.push(" AND left(key, 256) = ANY(").push_bind(Vec::from_iter(starts)).push(")");
    }
    if !criteria.reasons.is_empty() {
        sql.push(" AND (reason = ANY(").push_bind(all_storable(&criteria.reasons));
        if criteria.kind == Kind::Job {
            sql.push(") OR condition_reason = ANY(").push_bind(all_storable(&criteria.reasons));
        }
        sql.push("))");
    }
    for requirement in &criteria.selector.to_selector().0 {
        push_requirement(sql.push(" AND "), requirement);
    }
}

fn push_requirement(sql: &mut SqlBuilder, Requirement { key, test }: &Requirement) {
    let push_value = |sql: &mut SqlBuilder| {
        sql.push("(labels ->> ").push_bind(key.as_str()).push(")");
    };
    match test {
        Test::Exists | Test::Absent => {
            push_value(sql);
            sql.push(if *test == Test::Exists { " IS NOT NULL" } else { " IS NULL" });
        }
        Test::In(values) | Test::NotIn(values) => {
            push_value(sql.push("("));
            sql.push(" = ANY(").push_bind(all_storable(values));
            sql.push(if matches!(test, Test::In(_)) { ")) IS TRUE" } else { ")) IS NOT TRUE" });
        }
        Test::Above(bound) | Test::Below(bound) => {
            push_value(sql.push("substring("));
            sql.push(" FROM '^[0-9]{1,18}$')::int8").push(if matches!(test, Test::Above(_)) { " > " } else { " < " });
            sql.push_bind(*bound);
        }
    }
}

fn all_storable<'a>(texts: impl IntoIterator<Item = &'a Text>) -> Vec<String> {
    texts.into_iter().map(|text| storable(text)).collect()
}
