//! Log tails in PostgreSQL.

use sqlx::Row;

use super::{
    LONG_TIMEOUT, Postgres, TIMEOUT,
    connection::{query, within},
    storable,
};
use crate::store::{Error, Tail, room::Item};

const UPSERT: &str = "
    INSERT INTO podherd_log_tails AS stored VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
    ON CONFLICT (cluster, uid) DO UPDATE SET
        kept_ms = excluded.kept_ms, bytes = excluded.bytes, container = excluded.container, note = excluded.note,
        data = excluded.data
    WHERE excluded.data <> '' OR stored.data = ''";

impl Postgres {
    pub async fn put_tail(&self, item: &Item, tail: &Tail) -> Result<(), Error> {
        let put = async {
            let mut transaction = self.tails.begin_write().await?;
            let upsert = query(UPSERT).bind(self.cluster()).bind(&*item.uid).bind(item.namespace.as_str());
            let upsert = upsert.bind(item.time).bind(item.bytes as i64).bind(storable(&tail.container));
            upsert.bind(storable(&tail.note)).bind(&tail.data).execute(&mut transaction.connection).await?;
            transaction.commit().await
        };
        self.check(within(TIMEOUT, put).await)
    }

    pub async fn tail(&self, uid: &str) -> Result<Option<Tail>, Error> {
        let get = async {
            let mut transaction = self.lookups.begin_read().await?;
            let select = query("SELECT container, note, data FROM podherd_log_tails WHERE cluster = $1 AND uid = $2");
            let row = select.bind(self.cluster()).bind(uid).fetch_optional(&mut transaction.connection).await?;
            transaction.commit().await?;
            let Some(row) = row else { return Ok(None) };
            Ok(Some(Tail { container: row.try_get(0)?, note: row.try_get(1)?, data: row.try_get(2)? }))
        };
        self.check(within(TIMEOUT, get).await)
    }

    pub async fn list_tails(&self) -> Result<Vec<Item>, Error> {
        let list = async {
            let mut transaction = self.pruning.begin_read().await?;
            let select = query("SELECT uid, namespace, kept_ms, bytes FROM podherd_log_tails WHERE cluster = $1");
            let rows = select.bind(self.cluster()).fetch_all(&mut transaction.connection).await?;
            transaction.commit().await?;
            let read = |row: &sqlx::postgres::PgRow| {
                Ok(Item {
                    uid: row.try_get::<&str, _>(0)?.into(),
                    namespace: row.try_get::<&str, _>(1)?.into(),
                    time: row.try_get(2)?,
                    bytes: row.try_get::<i64, _>(3)?.unsigned_abs(),
                })
            };
            rows.iter().map(read).collect()
        };
        self.check(within(LONG_TIMEOUT, list).await)
    }

    pub async fn remove_tails(&self, uids: Vec<String>) -> Result<(), Error> {
        let remove = async {
            let mut transaction = self.pruning.begin_write().await?;
            let delete = query("DELETE FROM podherd_log_tails WHERE cluster = $1 AND uid = ANY($2)");
            delete.bind(self.cluster()).bind(uids).execute(&mut transaction.connection).await?;
            transaction.commit().await
        };
        self.check(within(LONG_TIMEOUT, remove).await)
    }
}
