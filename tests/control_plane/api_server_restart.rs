//! A restart of the API server, as at every upgrade, costs two replicas no ending.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    time::Duration,
};

use podherd::api::TaskState::{self, Failed, Succeeded};
use serde_json::json;
use tempfile::TempDir;
use tokio::time::sleep;

use crate::support::{pods::*, record::verdict_of, *};

const PODS_IN_FLIGHT: usize = 30;
const DOWNTIME: Duration = Duration::from_secs(3);
/// How long pods come and go before the restart, and after it.
const CHURN: Duration = Duration::from_secs(4);

/// Each pod's true ending, by name.
type Endings = BTreeMap<String, (TaskState, &'static str)>;

#[tokio::test]
async fn replicas_with_a_data_directory_each_lose_no_ending() {
    let directories = [(); 2].map(|()| TempDir::new().unwrap());
    run_rounds(directories.each_ref().map(|directory| ["--data-dir", directory.path().to_str().unwrap()])).await;
}

#[tokio::test]
async fn replicas_that_share_a_database_lose_no_ending() {
    let database = Postgres::start().await;
    run_rounds([["--store", &database.url()]; 2]).await;
}

async fn run_rounds(stores: [[&str; 2]; 2]) {
    let cluster = Cluster::own(&[("PODHERD_CONTROLLERS", "namespace")]).await;
    let start = async |store| Podherd::spawn(&cluster.kubeconfig, "", store).await.ready().await;
    let replicas = [start(&stores[0]).await, start(&stores[1]).await];
    let mut failures = Vec::new();
    for round in 1..=number_from_env("PODHERD_RESTART_ROUNDS", 1) {
        let namespace = cluster.new_namespace().await;
        let subscribe = async |replica| Watcher::synced(replica, in_namespace(&namespace)).await;
        let mut watchers = [subscribe(&replicas[0]).await, subscribe(&replicas[1]).await];
        let endings = tokio::select! {
            endings = churn_through_a_restart(&cluster, &namespace) => endings,
            never = cluster.renew_leases() => never,
        };
        for watcher in &mut watchers {
            read_to_the_end(&cluster, &namespace, watcher).await;
        }
        let wrong = wrong_endings(&endings, &watchers, stores[0] == stores[1]);
        println!("{} round {round}: {} pods, {} wrong", stores[0][0], endings.len(), wrong.len());
        for (name, problem) in wrong {
            let logs = replicas.each_ref().map(Podherd::log);
            logs.iter().flat_map(|log| log.lines()).filter(|line| line.contains(name)).for_each(|it| println!("{it}"));
            failures.push(format!("{name} {problem}"));
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

async fn churn_through_a_restart(cluster: &Cluster, namespace: &str) -> Endings {
    let (endings, is_over) = (RefCell::new(Endings::new()), Cell::new(false));
    let slots = (0..PODS_IN_FLIGHT).map(async |_| {
        while !is_over.get() {
            let name = unique("job");
            let ending = run_pod(cluster, namespace, &name).await;
            endings.borrow_mut().insert(name, ending);
        }
    });
    let restart = async {
        sleep(CHURN).await;
        cluster.control("stop-apiserver").await;
        sleep(DOWNTIME).await;
        cluster.control("start-apiserver").await;
        sleep(CHURN).await;
        is_over.set(true);
    };
    tokio::join!(futures::future::join_all(slots), restart);
    endings.into_inner()
}

/// Runs a pod for a second or two, and deletes it as soon as it has finished.
async fn run_pod(cluster: &Cluster, namespace: &str, name: &str) -> (TaskState, &'static str) {
    let pod = cluster.insist_on_creating(&task_on("nowhere", namespace, name)).await;
    let report = async |phase, state| {
        // As kubelets do since Kubernetes 1.34. It dates an exit that was written as the API server died, and that
        // so first shows together with the deletion.
        let observed = json!({"observedGeneration": pod["metadata"]["generation"]});
        let patch = json!({"status": merged(status(phase, &[("worker", state)]), observed)});
        cluster.insist("PATCH", &format!("{}/status", path(&pod)), patch).await;
    };
    report("Running", running()).await;
    sleep(Duration::from_millis(fastrand::u64(500..2500))).await;
    let (phase, code, ending) = if fastrand::u8(..4) == 0 {
        ("Failed", 3, (Failed, "Error"))
    } else {
        ("Succeeded", 0, (Succeeded, "Completed"))
    };
    report(phase, exited(code)).await;
    cluster.insist("DELETE", &path(&pod), json!({})).await;
    ending
}

/// Reads up to a last pod, and until every task that was shown has its verdict.
async fn read_to_the_end(cluster: &Cluster, namespace: &str, watcher: &mut Watcher) {
    let last = unique("last");
    cluster.create(&task_on("nowhere", namespace, &last)).await;
    watcher.task(&last, |_| true).await;
    let shown = Vec::from_iter(watcher.tasks().map(|task| task.pod_name.clone()));
    for name in shown.iter().filter(|name| name.starts_with("job")) {
        watcher.verdict(name).await;
    }
}

/// With a shared store, the replicas must also agree on each verdict's details.
fn wrong_endings<'a>(endings: &'a Endings, watchers: &[Watcher; 2], is_shared: bool) -> Vec<(&'a String, String)> {
    let check = |(name, ending): (&'a String, &(TaskState, &str))| {
        let verdicts = watchers
            .each_ref()
            .map(|watcher| watcher.tasks().find(|task| task.pod_name == *name && task.state().is_terminal()));
        let outcomes = verdicts.map(|task| task.map(outcome));
        if outcomes != [Some(*ending); 2] {
            return Some((name, format!("ended {ending:?}, and the replicas said {outcomes:?}")));
        }
        let [first, second] = verdicts.map(|task| task.map(verdict_of));
        (is_shared && first != second).then(|| (name, format!("has two verdicts: {first:?} and {second:?}")))
    };
    endings.iter().filter_map(check).collect()
}
