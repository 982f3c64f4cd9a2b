//! Counting tasks, as SQL. It must give what `Tally` gives for the same tasks.
//!
//! Where it can, a count reads `podherd_counts`, which has a few rows for each ten minutes, and single tasks only
//! for the rest of its period. A count of failures reads those from `podherd_failures`. migrations/1.3.sql has both.

use std::ops::Range;

use sqlx::{PgConnection, Row, postgres::PgRow};

use super::{
    pool::{Failure, query},
    search::{SUCCEEDED, SqlBuilder, fetch, push_matching_rows},
};
use crate::{
    api::{Fault, TaskState},
    search::{Counts, Criteria, Dimension, MAX_GROUPS, Summary, TimeSpent},
    work::Kind,
};

const NO_FAULT: i32 = Fault::None as i32;
/// How many numbers `Counts` has.
const COUNTS: usize = 9;
/// The time that a row of `podherd_counts` covers.
const INTERVAL_MS: i64 = 600_000;

const FOLD: &str = "
    WITH parts AS (
        DELETE FROM podherd_counts WHERE cluster = $1
            AND end_ms = ANY (ARRAY (SELECT DISTINCT end_ms FROM podherd_counts WHERE cluster = $1 AND NOT is_folded))
        RETURNING *
    )
    INSERT INTO podherd_counts
    SELECT cluster, end_ms, namespace, profile, state, fault, reason,
        sum(tasks), sum(without_requests), sum(run_ms), sum(cpu_ms), sum(gpu_ms), true
    FROM parts GROUP BY 1, 2, 3, 4, 5, 6, 7 HAVING sum(tasks) <> 0";

/// A table that can be counted, and what one of its rows stands for.
#[derive(Clone, Copy)]
struct Source {
    table: &'static str,
    counts: &'static str,
}

const SINGLE_TASKS: Source = Source {
    table: "podherd_tasks",
    counts: "1 AS tasks, (run_ms > 0 AND coalesce(cpu_ms, 0) = 0)::int4 AS without_requests",
};
const SINGLE_FAILURES: Source = Source { table: "podherd_failures", ..SINGLE_TASKS };
const INTERVALS: Source = Source { table: "podherd_counts", counts: "tasks, without_requests" };

/// Joins the rows of `podherd_counts` that are alike. Only one transaction at a time may call it for a cluster.
pub async fn fold(connection: &mut PgConnection, cluster: i32) -> Result<(), Failure> {
    query(FOLD).bind(cluster).execute(connection).await?;
    Ok(())
}

pub async fn summarize(
    connection: &mut PgConnection,
    cluster: i32,
    criteria: &Criteria,
    dimensions: &[Dimension],
) -> Result<Summary, Failure> {
    let failures = "FILTER (WHERE is_failure)";
    let counts: [(&str, String); COUNTS] = [
        ("tasks", "sum(tasks)".into()),
        ("failures", format!("sum(tasks) {failures}")),
        ("without_requests", "sum(without_requests)".into()),
        ("run", "sum(run_ms)".into()),
        ("cpu", "sum(cpu_ms)".into()),
        ("gpu", "sum(gpu_ms) FILTER (WHERE gpu_ms <> 0)".into()),
        ("lost_run", format!("sum(run_ms) {failures}")),
        ("lost_cpu", format!("sum(cpu_ms) {failures}")),
        ("lost_gpu", format!("sum(gpu_ms) {failures}")),
    ];
    let saturated = |sum: &str| format!("least(coalesce({sum}, 0), {})::int8", i64::MAX);
    let totals = counts.each_ref().map(|(name, _)| saturated(&format!("sum({name}) OVER ()"))).join(", ");
    let values = Vec::from_iter((0..dimensions.len()).map(|index| format!("value_{index}")));
    let of_groups = counts.iter().map(|(name, sum)| format!("{} AS {name}", saturated(sum)));
    let of_groups = Vec::from_iter(of_groups.chain(values.clone())).join(", ");

    let mut sql = SqlBuilder::new(format!("SELECT count(*) OVER (), {totals}, * FROM (SELECT {of_groups} FROM ("));
    for (index, (source, ended)) in parts(criteria, dimensions).into_iter().enumerate() {
        sql.push(if index == 0 { "SELECT " } else { " UNION ALL SELECT " }).push(source.counts);
        sql.push(format_args!(", run_ms, cpu_ms, gpu_ms, state <> {SUCCEEDED} AND fault <> {NO_FAULT} AS is_failure"));
        for (dimension, name) in dimensions.iter().zip(&values) {
            push_value(sql.push(", "), dimension);
            sql.push(" AS ").push(name);
        }
        push_matching_rows(&mut sql, source.table, cluster, &Criteria { ended: Some(ended), ..criteria.clone() });
    }
    sql.push(") AS parts");
    if !values.is_empty() {
        sql.push(" GROUP BY ").push(values.join(", "));
    }
    let order = ["tasks DESC".to_owned()].into_iter().chain(values).collect::<Vec<_>>().join(", ");
    sql.push(format_args!(") AS groups WHERE tasks > 0 ORDER BY {order} LIMIT {MAX_GROUPS}"));

    let rows = fetch(connection, sql).await?;
    let Some(first) = rows.first() else { return Ok(Summary::default()) };
    let groups: Result<_, Failure> = rows
        .iter()
        .map(|row| Ok((read_values(row, 1 + 2 * COUNTS, dimensions)?, read_counts(row, 1 + COUNTS)?)))
        .collect();
    Ok(Summary::new(groups?, read_counts(first, 1)?, first.try_get::<i64, _>(0)? as usize))
}

/// Divides the period of a count among the tables that it is read from.
fn parts(criteria: &Criteria, dimensions: &[Dimension]) -> Vec<(Source, Range<i64>)> {
    let ended = criteria.ended.clone().unwrap_or(i64::MIN..i64::MAX);
    let round_down = |time: i64| time.saturating_sub(time.rem_euclid(INTERVAL_MS));
    let whole = round_down(ended.start.saturating_add(INTERVAL_MS - 1))..round_down(ended.end);
    let single = if failures_can_answer(criteria) { SINGLE_FAILURES } else { SINGLE_TASKS };
    if whole.is_empty() || !intervals_can_answer(criteria, dimensions) {
        return vec![(single, ended)];
    }
    vec![(single, ended.start..whole.start), (single, whole.end..ended.end), (INTERVALS, whole)]
}

/// Whether `podherd_failures` has all the rows and columns that a count reads.
fn failures_can_answer(criteria: &Criteria) -> bool {
    let Criteria { pod_names, keys, cron_jobs, .. } = criteria;
    criteria.kind == Kind::Task
        && !criteria.allows_successes()
        && [pod_names, keys, cron_jobs].iter().all(|allowed| allowed.is_empty())
}

/// Whether `podherd_counts` has all the columns that a count reads.
fn intervals_can_answer(criteria: &Criteria, dimensions: &[Dimension]) -> bool {
    use Dimension::{Fault, Namespace, Profile, Reason, State};

    let Criteria { nodes, workloads, cron_jobs, .. } = criteria;
    criteria.kind == Kind::Task
        && !criteria.reads_labels_or_names()
        && [nodes, workloads, cron_jobs].iter().all(|allowed| allowed.is_empty())
        && dimensions.iter().all(|it| matches!(it, Namespace | Profile | State | Fault | Reason))
}

fn push_value(sql: &mut SqlBuilder, dimension: &Dimension) {
    match dimension {
        Dimension::State => sql.push("state"),
        Dimension::Reason => sql.push("reason"),
        Dimension::Fault => sql.push("fault"),
        Dimension::Node => sql.push("node"),
        Dimension::Zone => sql.push("coalesce(zone, '')"),
        Dimension::Workload => sql.push("coalesce(workload, '')"),
        Dimension::Namespace => sql.push("namespace"),
        Dimension::Profile => sql.push("profile"),
        Dimension::Label(key) => sql.push("coalesce(labels ->> ").push_bind(key.as_str()).push(", '') COLLATE \"C\""),
    };
}

fn read_counts(row: &PgRow, first: usize) -> Result<Counts, Failure> {
    let number = |offset: usize| row.try_get::<i64, _>(first + offset);
    Ok(Counts {
        tasks: number(0)?,
        failures: number(1)?,
        without_requests: number(2)?,
        spent: TimeSpent { run: number(3)?, cpu: number(4)?, gpu: number(5)? },
        lost: TimeSpent { run: number(6)?, cpu: number(7)?, gpu: number(8)? },
    })
}

fn read_values(row: &PgRow, first: usize, dimensions: &[Dimension]) -> Result<Vec<String>, Failure> {
    let read = |(column, dimension): (usize, &Dimension)| {
        Ok(match dimension {
            Dimension::State => TaskState::try_from(row.try_get::<i32, _>(column)?).unwrap_or_default().label().into(),
            Dimension::Fault => {
                Dimension::name_of_fault(Fault::try_from(row.try_get::<i32, _>(column)?).unwrap_or_default()).into()
            }
            _ => row.try_get(column)?,
        })
    };
    (first..).zip(dimensions).map(read).collect()
}
