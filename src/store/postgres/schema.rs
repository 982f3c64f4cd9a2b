//! Bringing the tables up to date, and finding a cluster's place in them.

use sqlx::{PgConnection, Row};

use super::pool::{Failure, query};
use crate::store::interface::Scope;

/// Each brings the schema from the version before it to its own. One that is released never changes.
const MIGRATIONS: [&str; 1] = [include_str!("migrations/1.sql")];
/// The advisory lock under which replicas that start together take turns. It spells "podherd".
const SCHEMA_LOCK: i64 = 0x0070_6f64_6865_7264;

/// Applies the migrations that are missing, and returns the cluster's ID, which may be new. Call it in a transaction.
pub async fn prepare(connection: &mut PgConnection, scope: &Scope) -> Result<i32, Failure> {
    query("SELECT pg_advisory_xact_lock($1)").bind(SCHEMA_LOCK).execute(&mut *connection).await?;
    migrate(connection).await?;
    match find_by_name(connection, scope).await? {
        Some(id) => Ok(id),
        None => add_name(connection, scope).await,
    }
}

async fn migrate(connection: &mut PgConnection) -> Result<(), Failure> {
    // Asked first, since even CREATE TABLE IF NOT EXISTS takes the right to create tables.
    let exists = query("SELECT to_regclass('podherd_schema') IS NOT NULL").fetch_one(&mut *connection).await?;
    if !exists.try_get::<bool, _>(0)? {
        query("CREATE TABLE podherd_schema (version integer PRIMARY KEY)").execute(&mut *connection).await?;
    }
    let row = query("SELECT coalesce(max(version), 0) FROM podherd_schema").fetch_one(&mut *connection).await?;
    let current: i32 = row.try_get(0)?;
    let known = MIGRATIONS.len() as i32;
    if current > known {
        return Err(Failure::Unusable(format!(
            "it has schema version {current}, and this podherd reads {known}; run the newer podherd that wrote it"
        )));
    }
    for (version, migration) in (1..).zip(MIGRATIONS) {
        if version > current {
            sqlx::raw_sql(migration).execute(&mut *connection).await?;
            query("INSERT INTO podherd_schema VALUES ($1)").bind(version).execute(&mut *connection).await?;
        }
    }
    Ok(())
}

async fn find_by_name(connection: &mut PgConnection, scope: &Scope) -> Result<Option<i32>, Failure> {
    let find = "SELECT id, identity FROM podherd_clusters JOIN podherd_cluster_names ON cluster = id WHERE name = $1";
    let Some(row) = query(find).bind(&scope.cluster).fetch_optional(&mut *connection).await? else { return Ok(None) };
    let id: i32 = row.try_get(0)?;
    match (row.try_get::<Option<String>, _>(1)?, &scope.identity) {
        (Some(stored), Some(identity)) if stored != *identity => {
            return Err(Failure::Unusable(format!(
                "the name {:?} belongs to another cluster there (kube-system UID {stored}, not {identity}); \
                 give this cluster another name or database",
                scope.cluster
            )));
        }
        (None, Some(identity)) => {
            let learn = "UPDATE podherd_clusters SET identity = $2 \
                         WHERE id = $1 AND NOT EXISTS (SELECT FROM podherd_clusters WHERE identity = $2)";
            query(learn).bind(id).bind(identity).execute(connection).await?;
        }
        _ => {}
    }
    Ok(Some(id))
}

/// A cluster that is known by its identity keeps its rows under the new name.
async fn add_name(connection: &mut PgConnection, scope: &Scope) -> Result<i32, Failure> {
    let add = "INSERT INTO podherd_clusters (identity) VALUES ($1) \
               ON CONFLICT (identity) DO UPDATE SET identity = excluded.identity RETURNING id";
    let id: i32 = query(add).bind(&scope.identity).fetch_one(&mut *connection).await?.try_get(0)?;
    query("INSERT INTO podherd_cluster_names VALUES ($1, $2)")
        .bind(&scope.cluster)
        .bind(id)
        .execute(connection)
        .await?;
    Ok(id)
}
