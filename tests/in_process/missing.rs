//! Expected keys that have no pod.

use std::time::Duration;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn only_a_key_with_no_pod_is_missing() {
    let server = ApiServer::new();
    server.put(task_pod("p"));
    let replica = Replica::start(&server).await;
    let mut subscriber = replica.subscribe(&["p", "ghost"]).await;
    assert!(subscriber.missing_within(29).await.is_empty(), "a pod gets 30 s to appear");
    assert_eq!(subscriber.missing_within(60).await, ["ghost"]);
}

#[tokio::test(start_paused = true)]
async fn a_subscriber_that_stops_reading_keeps_missing_from_no_other() {
    let server = ApiServer::new();
    let replica = Replica::start(&server).await;
    let lists = replica.link.sent(Verb::List, Kind::Pod).len();
    replica.link.inject(Verb::List, Kind::Pod, Fault::Delay(Duration::from_secs(5)));

    // It stops reading while the list that checks its key is under way.
    let mut stalled = replica.subscribe(&["ghost-a"]).await;
    eventually("a list of pods", async || {
        assert!(stalled.missing_within(1).await.is_empty());
        replica.link.sent(Verb::List, Kind::Pod).len() > lists
    })
    .await;

    let mut other = replica.subscribe(&["ghost-b"]).await;
    assert_eq!(other.missing_within(120).await, ["ghost-b"]);
    assert_eq!(stalled.missing_within(120).await, ["ghost-a"]);
}

#[tokio::test(start_paused = true)]
async fn a_key_whose_pod_cannot_be_decoded_is_not_missing() {
    let server = ApiServer::new();
    server.put(undecodable_pod("garbled"));
    let replica = Replica::start(&server).await;
    assert!(replica.pod_names().await.is_empty(), "the pod was decoded after all");
    assert_eq!(replica.subscribe(&["garbled"]).await.missing_within(120).await, [""; 0]);

    server.remove(Kind::Pod, "garbled");
    assert_eq!(replica.subscribe(&["garbled"]).await.missing_within(120).await, ["garbled"]);
}
