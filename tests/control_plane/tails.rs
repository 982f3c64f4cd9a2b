//! Log tails keep to their limits in every place that can hold them.

use std::time::Duration;

use jiff::Timestamp;
use podherd::{
    store::{Backend, DataFile, HistoryLimits, Options, Owner, Place, Tail, TailLimits, Tails, UrlSource},
    work::Retention,
};
use tempfile::TempDir;

use crate::support::*;

const LIMITS: TailLimits = TailLimits { age: Duration::from_secs(1000), max_bytes: 50_000 };

async fn tails_at(place: Place) -> Tails {
    let retention = Retention { age: Duration::ZERO, max_tasks: 0, max_bytes: 0 };
    let options = Options { place, retention, history: HistoryLimits { age: Duration::ZERO, max_bytes: 0 } };
    let owner = Owner { name: "east".into(), identity: None, namespaces: Vec::new() };
    Backend::open(&options, &owner, Timestamp::now()).await.unwrap().0.tails(LIMITS)
}

#[tokio::test]
async fn a_namespace_over_its_share_loses_its_own_oldest_tails_and_all_go_in_time() {
    let (directory, database) = (TempDir::new().unwrap(), Postgres::start().await);
    let file = Place::File(DataFile { path: directory.path().join("east.redb"), in_use: Vec::new() });
    let url = UrlSource::Given(database.url().try_into().unwrap());
    let shared = Place::Database { url, guess_wait: Duration::ZERO, import: None };
    let second = |second| Timestamp::from_second(second).unwrap();
    let tail = Tail { container: "worker".into(), data: b"\0\xff\n".repeat(300), note: "cut".into() };

    for tails in [Tails::in_memory(LIMITS), tails_at(file).await, tails_at(shared).await] {
        assert_eq!(tails.get(&"quiet".into()).await.unwrap(), None);
        tails.put(&"quiet".into(), &"quiet".into(), tail.clone(), second(0)).await.unwrap();
        tails.put(&"quiet".into(), &"quiet".into(), Tail::default(), second(0)).await.unwrap();
        let mut kept = Vec::new();
        for number in 0..200 {
            tails.put(&number.to_string().into(), &"loud".into(), tail.clone(), second(number)).await.unwrap();
        }
        for number in 0..200 {
            kept.extend(tails.get(&number.to_string().into()).await.unwrap().map(|_| number));
        }

        assert!(kept.len() > 30 && kept.len() * tail.data.len() < 50_000, "{kept:?}");
        assert_eq!(kept, Vec::from_iter(200 - kept.len()..200));
        assert_eq!(tails.get(&"quiet".into()).await.unwrap().as_ref(), Some(&tail));
        tails.prune(second(1100)).await.unwrap();
        assert!(
            tails.get(&"quiet".into()).await.unwrap().is_none() && tails.get(&"199".into()).await.unwrap().is_some()
        );
    }
}
