//! Bringing the tables up to date, and finding a cluster's place in them.

use sqlx::{PgConnection, Row};

use super::pool::{Failure, query};
use crate::store::interface::Scope;

/// A podherd refuses a later version than this.
const VERSION: i32 = 1;
/// Each brings the schema to the next minor version, from 1.0 on. One that is released never changes.
/// They only add, so a podherd accepts minor versions that it doesn't know.
const MIGRATIONS: [&str; 4] = [
    include_str!("migrations/1.sql"),
    include_str!("migrations/1.1.sql"),
    include_str!("migrations/1.2.sql"),
    include_str!("migrations/1.3.sql"),
];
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

pub async fn is_up_to_date(connection: &mut PgConnection) -> Result<bool, Failure> {
    Ok(applied_migrations(connection).await? >= MIGRATIONS.len())
}

async fn applied_migrations(connection: &mut PgConnection) -> Result<usize, Failure> {
    // Not `to_regclass`: its cache can still lack a table that another replica made while this one waited for the lock.
    let select = "SELECT EXISTS (SELECT FROM pg_tables WHERE tablename = 'podherd_schema' \
                  AND schemaname = ANY (current_schemas(false)))";
    let exists = query(select).fetch_one(&mut *connection).await?;
    if !exists.try_get::<bool, _>(0)? {
        return Ok(0);
    }
    // Version 1.0 has no column `minor`.
    let select = "SELECT version, coalesce((to_jsonb(podherd_schema) ->> 'minor')::int4, 0) \
                  FROM podherd_schema ORDER BY version DESC LIMIT 1";
    let row = query(select).fetch_one(connection).await?;
    let version: i32 = row.try_get(0)?;
    if version > VERSION {
        return Err(Failure::Unusable(format!(
            "it has schema version {version}, and this podherd reads {VERSION}; run the newer podherd that wrote it"
        )));
    }
    Ok(row.try_get::<i32, _>(1)?.unsigned_abs() as usize + 1)
}

async fn migrate(connection: &mut PgConnection) -> Result<(), Failure> {
    let applied = applied_migrations(connection).await?;
    if applied == 0 {
        query("CREATE TABLE podherd_schema (version integer PRIMARY KEY)").execute(&mut *connection).await?;
        query("INSERT INTO podherd_schema VALUES ($1)").bind(VERSION).execute(&mut *connection).await?;
    }
    for (minor, migration) in (0..).zip(MIGRATIONS).skip(applied) {
        sqlx::raw_sql(migration).execute(&mut *connection).await?;
        if minor > 0 {
            query("UPDATE podherd_schema SET minor = $1").bind(minor).execute(&mut *connection).await?;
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
