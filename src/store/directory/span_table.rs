//! The table `coverage`. The data file has one, and the history file another for what it has dropped.

use redb::{Database, ReadableDatabase, ReadableTable, ReadableTableMetadata, TableDefinition, WriteTransaction};

use super::redb_file::open_if_present;
use crate::{
    search::{Claim, Coverage, SpanKey},
    work::Kind,
};

/// Whether the span is about Jobs, its claim, its namespace and its start.
type StoredSpanKey<'a> = (bool, u8, &'a str, i64);

/// The value is the span's end.
const SPANS: TableDefinition<StoredSpanKey<'_>, i64> = TableDefinition::new("coverage");

pub fn read(database: &Database) -> Result<Coverage, redb::Error> {
    match open_if_present(&database.begin_read()?, SPANS)? {
        Some(table) => read_all(&table),
        None => Ok(Coverage::default()),
    }
}

/// Adds spans or moves their ends forward, and keeps the number of rows bounded.
pub fn add(transaction: &WriteTransaction, spans: &Coverage) -> Result<(), redb::Error> {
    if spans.is_empty() {
        return Ok(());
    }
    let mut table = transaction.open_table(SPANS)?;
    let rows_before = table.len()?;
    for (key, end) in spans.iter() {
        if table.get(stored_key(key))?.is_none_or(|stored| stored.value() < end) {
            table.insert(stored_key(key), end)?;
        }
    }
    if table.len()? == rows_before {
        return Ok(());
    }
    let excess = read_all(&table)?.take_excess();
    for (key, _) in excess.iter() {
        table.remove(stored_key(key))?;
    }
    drop(table);
    add(transaction, &excess.losses_for_all_namespaces())
}

/// Puts `spans` in the place of all that are stored.
pub fn replace(transaction: &WriteTransaction, spans: &Coverage) -> Result<(), redb::Error> {
    transaction.delete_table(SPANS)?;
    add(transaction, spans)
}

fn read_all(table: &impl ReadableTable<StoredSpanKey<'static>, i64>) -> Result<Coverage, redb::Error> {
    let mut coverage = Coverage::default();
    for entry in table.iter()? {
        let (key, end) = entry?;
        let (is_job, claim, namespace, start) = key.value();
        let Some(claim) = Claim::from_repr(claim) else { continue };
        let kind = if is_job { Kind::Job } else { Kind::Task };
        coverage.add(SpanKey { kind, claim, namespace: namespace.into(), start }, end.value());
    }
    Ok(coverage)
}

fn stored_key(key: &SpanKey) -> StoredSpanKey<'_> {
    (key.kind == Kind::Job, key.claim as u8, &key.namespace, key.start)
}
