//! The table `podherd_coverage`. A trigger adds to it what is deleted from `podherd_tasks`.

use sqlx::{PgConnection, Row};

use super::pool::{Failure, Statement, query};
use crate::{
    search::{Claim, Coverage, SpanKey},
    work::Kind,
};

/// No watch has seen past the database's present, whatever its replica's clock says.
const UPSERT: &str = "
    INSERT INTO podherd_coverage AS stored
    SELECT $1, is_job, claim, namespace, start_ms, least(end_ms, latest)
    FROM unnest($2::bool[], $3::int2[], $4::text[], $5::int8[], $6::int8[]) AS given (is_job, claim, namespace, start_ms, end_ms),
        LATERAL (SELECT CASE WHEN claim = 1 THEN (extract(epoch FROM now()) * 1000)::int8 ELSE end_ms END) AS clock (latest)
    WHERE start_ms <= latest
    ON CONFLICT (cluster, is_job, claim, namespace, start_ms) DO UPDATE SET end_ms = excluded.end_ms
    WHERE stored.end_ms < excluded.end_ms";

/// A span that has grown meanwhile stays.
const DELETE: &str = "
    DELETE FROM podherd_coverage WHERE cluster = $1 AND (is_job, claim, namespace, start_ms, end_ms) IN (
        SELECT * FROM unnest($2::bool[], $3::int2[], $4::text[], $5::int8[], $6::int8[]))";

pub async fn read(connection: &mut PgConnection, cluster: i32) -> Result<Coverage, Failure> {
    let select = query("SELECT is_job, claim, namespace, start_ms, end_ms FROM podherd_coverage WHERE cluster = $1");
    let mut coverage = Coverage::default();
    for row in select.bind(cluster).fetch_all(connection).await? {
        let kind = if row.try_get(0)? { Kind::Job } else { Kind::Task };
        let Some(claim) = u8::try_from(row.try_get::<i16, _>(1)?).ok().and_then(Claim::from_repr) else { continue };
        let namespace = row.try_get::<&str, _>(2)?.into();
        coverage.add(SpanKey { kind, claim, namespace, start: row.try_get(3)? }, row.try_get(4)?);
    }
    Ok(coverage)
}

pub async fn write(connection: &mut PgConnection, cluster: i32, spans: &Coverage) -> Result<(), Failure> {
    if !spans.is_empty() {
        with_spans(UPSERT, cluster, spans).execute(connection).await?;
    }
    Ok(())
}

/// Keeps the number of rows bounded.
pub async fn prune(connection: &mut PgConnection, cluster: i32) -> Result<(), Failure> {
    let excess = read(connection, cluster).await?.take_excess();
    if !excess.is_empty() {
        with_spans(DELETE, cluster, &excess).execute(&mut *connection).await?;
    }
    write(connection, cluster, &excess.losses_for_all_namespaces()).await
}

fn with_spans(sql: &'static str, cluster: i32, spans: &Coverage) -> Statement {
    query(sql)
        .bind(cluster)
        .bind(Vec::from_iter(spans.iter().map(|(key, _)| key.kind == Kind::Job)))
        .bind(Vec::from_iter(spans.iter().map(|(key, _)| key.claim as i16)))
        .bind(Vec::from_iter(spans.iter().map(|(key, _)| key.namespace.to_string())))
        .bind(Vec::from_iter(spans.iter().map(|(key, _)| key.start)))
        .bind(Vec::from_iter(spans.iter().map(|(_, end)| end)))
}
