//! Records every change to nodes and pods, and replays them in the order in which they were stored.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use futures::{AsyncBufReadExt, StreamExt};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::pool::*;
use crate::support::*;

pub struct Recorder {
    /// The objects that there were at the start count as added.
    events: Arc<Mutex<Vec<Value>>>,
    began_at: u64,
    _watches: Vec<AbortOnDropHandle<()>>,
}

#[derive(Debug, Default)]
pub struct Findings {
    pub most_cordoned: usize,
    /// Each node's name and zone, whenever it was cordoned.
    pub cordons: Vec<(String, String)>,
    /// By the label `app`.
    pub fewest_ready: BTreeMap<String, usize>,
    pub evicted_services: usize,
    pub evicted_tasks: usize,
}

impl Recorder {
    /// The pool must be at rest.
    pub async fn start(pool: &Pool) -> Self {
        let events = Arc::new(Mutex::new(Vec::new()));
        let mut watches = Vec::new();
        for path in ["/api/v1/nodes", PODS] {
            let list = pool.cluster.get(path).await.unwrap();
            events
                .lock()
                .extend(list["items"].as_array().unwrap().iter().map(|it| json!({"type": "ADDED", "object": it})));
            let request = http::Request::get(format!("{path}?watch=true&resourceVersion={}", version(&list)));
            let stream = pool.cluster.client.request_stream(request.body(Vec::new()).unwrap()).await.unwrap();
            let events = events.clone();
            let record = stream.lines().for_each(move |line| {
                events.lock().push(serde_json::from_str(&line.unwrap()).unwrap());
                async {}
            });
            watches.push(AbortOnDropHandle::new(tokio::spawn(record)));
        }
        Self { events, began_at: pool.cluster.current_version().await, _watches: watches }
    }

    pub async fn finish(self, pool: &Pool) -> Findings {
        // Makes a last change of each kind, which shows that its watch has missed nothing up to now.
        for path in ["/api/v1/nodes", PODS] {
            let object = format!("{path}/{}", name(&pool.list(path).await[0]));
            let last =
                pool.cluster.request("PATCH", &object, &json!({"metadata": {"labels": {"last": "change"}}})).await;
            let is_last = |event: &Value| version(&event["object"]) == version(&last);
            eventually("the watch", async || self.events.lock().iter().any(is_last).then_some(())).await;
        }
        let mut events = self.events.lock().clone();
        events.sort_by_key(|event| version(&event["object"]));
        replay(&events, self.began_at)
    }
}

fn replay(events: &[Value], began_at: u64) -> Findings {
    let mut findings = Findings::default();
    let (mut cordoned, mut evicted) = (HashSet::new(), HashSet::new());
    let mut ready: HashMap<&str, HashSet<&str>> = HashMap::new();
    for event in events {
        let object = &event["object"];
        let labels = &object["metadata"]["labels"];
        let Some(app) = labels["app"].as_str() else {
            if !is_cordoned(object) {
                cordoned.remove(name(object));
            } else if cordoned.insert(name(object)) {
                findings.cordons.push((name(object).into(), labels[ZONE].as_str().unwrap().into()));
            }
            findings.most_cordoned = findings.most_cordoned.max(cordoned.len());
            continue;
        };
        let pods = ready.entry(app).or_default();
        if is_ready(object) && event["type"] != "DELETED" {
            pods.insert(uid(object));
        } else if pods.remove(uid(object)) && version(object) > began_at {
            let fewest = findings.fewest_ready.entry(app.into()).or_insert(usize::MAX);
            *fewest = pods.len().min(*fewest);
        }
        if object["status"]["conditions"].to_string().contains("EvictionByEvictionAPI") && evicted.insert(uid(object)) {
            match object["status"]["phase"].as_str() {
                _ if object["spec"]["restartPolicy"] == "Always" => findings.evicted_services += 1,
                Some("Succeeded") => {}
                _ => findings.evicted_tasks += 1,
            }
        }
    }
    findings
}
