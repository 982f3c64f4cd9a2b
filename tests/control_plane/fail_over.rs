//! A subscriber moves between replicas that share a database.

use podherd::api::{
    TaskState::{Running, Succeeded},
    watch_task_states_response::Event,
};

use crate::{
    support::*,
    watch::{finish, start_task},
};

#[tokio::test]
async fn a_snapshot_has_the_verdicts_of_other_replicas_and_waits_for_no_database_that_is_down() {
    let (cluster, database) = (Cluster::shared().await, Postgres::start().await);
    let namespace = cluster.new_namespace().await;
    let upstream = Proxy::to(cluster.address()).await;
    let kubeconfig = cluster.kubeconfig_with(Some(&upstream.address), None);
    let args = ["-n", &namespace, "--store", &database.url()];
    let ahead = Podherd::spawn(&cluster.kubeconfig, "", &args).await;
    let behind = Podherd::spawn(kubeconfig.path(), "", &args).await;
    let subscribe = async |replica| Watcher::synced(replica, in_namespace(&namespace)).await;
    let (mut of_ahead, mut of_behind) = (subscribe(&ahead).await, subscribe(&behind).await);

    // A replica also reads the store by itself now and then, so one pod could pass by luck.
    let mut pods = Vec::new();
    for number in 0..5 {
        let pod = pods.push_mut(start_task(&cluster, &namespace, &format!("job-{number}")).await);
        of_behind.in_state(name(pod), Running).await;
    }
    upstream.set(Link::Cut);
    for pod in &pods {
        finish(&cluster, pod, 0).await;
        of_ahead.verdict(name(pod)).await;
        assert_eq!(subscribe(&behind).await.task(name(pod), |_| true).await.state(), Succeeded);
    }

    database.crash().await;
    let mut watcher = subscribe(&ahead).await;
    assert_eq!(watcher.tasks().count(), pods.len());
    let beat = watcher.until("a heartbeat", |event| if let Event::Heartbeat(it) = event { Some(it) } else { None });
    assert!(beat.await.store_down_since.is_some());
}
