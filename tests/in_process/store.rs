//! A replica on a data directory, through crashes.

use crate::support::*;

fn come_and_go(server: &ApiServer, name: &str) {
    server.put(task_pod(name));
    server.patch(Kind::Pod, name, succeeded(server.now()));
    server.remove(Kind::Pod, name);
}

#[tokio::test(start_paused = true)]
async fn a_restart_keeps_its_verdicts_and_catches_up_on_what_it_missed() {
    let server = ApiServer::new();
    let replica = Replica::start_in(&server, TempDir::new().unwrap(), "").await;
    come_and_go(&server, "before");
    pass(5).await;
    assert_eq!(replica.status("before").await, "SUCCEEDED (Completed)");

    let data = replica.crash().await;
    come_and_go(&server, "meanwhile");
    let replica = Replica::start_in(&server, data, "").await;

    assert_eq!(replica.status("before").await, "SUCCEEDED (Completed)");
    assert_eq!(replica.status("meanwhile").await, "SUCCEEDED (Completed)");
}

#[tokio::test(start_paused = true)]
async fn a_task_goes_from_the_retention_to_the_history_and_then_for_good() {
    const CONFIG: &str = "tasks: {retention: 1m, history: 5m}";
    let server = ApiServer::new();
    let replica = Replica::start_in(&server, TempDir::new().unwrap(), CONFIG).await;
    come_and_go(&server, "p");
    pass(120).await;
    let replica = Replica::start_in(&server, replica.crash().await, CONFIG).await;
    let in_history = async || {
        let request = ListTasksRequest { ended_after: Some(Default::default()), ..Default::default() };
        replica.client().list_tasks(request).await.unwrap().into_inner().tasks.len()
    };

    assert!(replica.pod_names().await.is_empty());
    assert_eq!(in_history().await, 1);
    pass(300).await;
    assert_eq!(in_history().await, 0);
}
