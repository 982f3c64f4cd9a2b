//! The real Eviction API's answers, each told from the others.

use podherd::{
    cluster::{
        Api,
        wire::{Decoder, Format},
    },
    model::{Meta, Obstacle},
};
use serde_json::{Value, json};

use crate::{drain_rig::*, support::*};

#[tokio::test]
async fn each_answer_is_told_apart() {
    let cluster = Cluster::shared().await;
    let site = Site::new(&cluster).await;
    let api = Api::new(cluster.client.clone(), http::Uri::default(), Format::Json, Decoder::default(), 100);
    let meta = |pod: &Value| Meta {
        uid: uid(pod).into(),
        namespace: (&site.namespace).into(),
        name: name(pod).into(),
        ..Meta::default()
    };
    let evict = async |pod: Meta| api.evict(&pod).await.map_err(|error| Obstacle::of(&error));

    let free = site.service("free", json!({})).await;
    assert_eq!(evict(Meta { uid: "another".into(), ..meta(&free) }).await, Err(Obstacle::Replaced));
    api.dry_run_eviction(&meta(&free)).await.unwrap();
    site.assert_untouched(&free).await;
    assert_eq!(evict(meta(&free)).await, Ok(()));
    assert_eq!(evict(meta(&free)).await, Err(Obstacle::Gone));

    let held =
        site.service("held", pods::merged(web(), json!({"metadata": {"finalizers": ["example.com/keep"]}}))).await;
    site.budget("first", 1, 1).await;
    assert_eq!(evict(meta(&held)).await, Err(Obstacle::Budget));
    site.budget("second", 0, 1).await;
    assert_eq!(evict(meta(&held)).await, Err(Obstacle::SeveralBudgets));

    cluster.request("DELETE", &format!("/api/v1/namespaces/{}", site.namespace), &Value::Null).await;
    let is_terminating = async || (evict(meta(&held)).await == Err(Obstacle::NamespaceTerminating)).then_some(());
    eventually("the namespace to be terminating", is_terminating).await;
    cluster.patch(&held, json!({"metadata": {"finalizers": null}})).await;
}
