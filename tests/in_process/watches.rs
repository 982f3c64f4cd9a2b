//! Verdicts while a watch is down, and after it comes back.

use std::time::Duration;

use podherd::api::watch_task_states_response::Event;

use crate::support::*;

/// A cluster with one node, and the task `p` running on it.
fn one_task() -> ApiServer {
    let server = ApiServer::new();
    server.put(node(NODE));
    server.put(task_pod("p"));
    server
}

/// A task's exit looks like a success, so podherd waits a while for the kubelet's word. `disturb` then breaks the
/// watch for longer than that wait. The word is last in the backlog, whose events come `gap` apart.
async fn status_after_a_break(disturb: impl FnOnce(&Link), gap: Duration) -> String {
    let server = one_task();
    server.put(task_pod("late").with(json!({"spec": {"activeDeadlineSeconds": 95}})));
    let replica = Replica::start(&server).await;
    server.patch(Kind::Pod, "late", exited(0, server.now()));
    pass(1).await;

    disturb(&replica.link);
    for host in 1..=5 {
        server.patch(Kind::Pod, "p", json!({"status": {"podIP": format!("10.0.0.{host}")}}));
    }
    server.patch(Kind::Pod, "late", json!({"status": {"phase": "Failed", "reason": "DeadlineExceeded"}}));
    server.put(node("other"));
    pass(30).await;
    replica.link.space_backlogs(gap);
    replica.link.mend();
    pass(60).await;
    replica.status("late").await
}

#[tokio::test(start_paused = true)]
async fn no_timer_ends_a_task_before_the_backlog_is_read() {
    for gap in [20, 300, 2500].map(Duration::from_millis) {
        let status = status_after_a_break(|link| link.cut_watches(Kind::Pod), gap).await;
        assert_eq!(status, "FAILED (DeadlineExceeded)", "with {gap:?} between events");
    }
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_is_closed_early_is_a_break_too() {
    let status = status_after_a_break(|link| link.close_watches(Kind::Pod), Duration::from_millis(20)).await;
    assert_eq!(status, "FAILED (DeadlineExceeded)");
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_is_never_quiet_catches_up_all_the_same() {
    let server = one_task();
    server.put(task_pod("done"));
    let replica = Replica::start(&server).await;
    server.patch(Kind::Pod, "done", exited(0, server.now()));
    pass(1).await;
    replica.link.cut_watches(Kind::Pod);
    pass(30).await;
    replica.link.mend();

    for step in 0..100 {
        server.patch(Kind::Pod, "p", json!({"metadata": {"labels": {"step": step.to_string()}}}));
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    assert_eq!(replica.status("done").await, "SUCCEEDED (Completed)");
}

#[tokio::test(start_paused = true)]
async fn endings_are_replayed_from_the_oldest_version_that_a_410_names() {
    let server = one_task();
    server.put(task_pod("too-early"));
    let replica = Replica::start(&server).await;
    replica.link.cut();
    pass(1).await;
    server.remove(Kind::Pod, "too-early");
    server.compact();
    server.put(task_pod("brief"));
    for name in ["p", "brief"] {
        server.patch(Kind::Pod, name, succeeded(server.now()));
        server.remove(Kind::Pod, name);
    }
    replica.link.mend();
    pass(30).await;

    assert_eq!(replica.status("p").await, "SUCCEEDED (Completed)");
    assert_eq!(replica.status("brief").await, "SUCCEEDED (Completed)");
    assert_eq!(replica.status("too-early").await, "LOST (PodNotFound)");
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_is_throttled_waits_as_long_as_it_is_told() {
    for fault in [Fault::Throttle(10), Fault::ThrottleByHeader(10)] {
        let server = one_task();
        let replica = Replica::start(&server).await;
        replica.link.inject(Verb::Watch, Kind::Pod, fault);
        pass(90).await;
        let sent = replica.link.sent(Verb::Watch, Kind::Pod);
        let gaps = Vec::from_iter(sent.windows(2).map(|pair| pair[1].at.duration_since(pair[0].at).as_secs()));
        assert!(gaps.len() > 5 && gaps.iter().all(|gap| *gap >= 10), "{fault:?}: {gaps:?}");
    }
}

fn write_other_objects(server: &ApiServer, count: usize) {
    for number in 0..count {
        server.put(node(&format!("other-{number}")));
    }
}

/// A replica that has seen `p` and `undone` run, and a version from before `undone`.
async fn before_a_restore(server: &ApiServer) -> (Replica, u64) {
    // The renewals of their Lease would soon make up for the versions that the restore undoes.
    let replica = Replica::start_with(server, server.link(), "features: {events: false}").await;
    let snapshot = server.version();
    write_other_objects(server, 10);
    server.put(task_pod("undone"));
    pass(1).await;
    (replica, snapshot)
}

#[tokio::test(start_paused = true)]
async fn a_restore_that_breaks_no_watch_is_noticed() {
    let server = one_task();
    let (replica, snapshot) = before_a_restore(&server).await;
    server.restore(snapshot);
    server.patch(Kind::Pod, "p", succeeded(server.now()));
    pass(45).await;
    assert_eq!(replica.status("p").await, "SUCCEEDED (Completed)");
    assert_eq!(replica.status("undone").await, "LOST (PodNotFound)");
}

#[tokio::test(start_paused = true)]
async fn a_restore_during_a_long_break_is_noticed_though_the_versions_have_caught_up() {
    let server = one_task();
    let (replica, snapshot) = before_a_restore(&server).await;
    replica.link.cut();
    server.restore(snapshot);
    server.patch(Kind::Pod, "p", succeeded(server.now()));
    write_other_objects(&server, 20);
    pass(60).await;
    replica.link.mend();
    pass(30).await;
    assert_eq!(replica.status("p").await, "SUCCEEDED (Completed)");
    assert_eq!(replica.status("undone").await, "LOST (PodNotFound)");
}

fn full_lists(replica: &Replica) -> usize {
    replica.link.sent(Verb::List, Kind::Pod).iter().filter(|list| !list.is_probe).count()
}

#[tokio::test(start_paused = true)]
async fn a_short_break_costs_no_list() {
    let server = one_task();
    let replica = Replica::start(&server).await;
    let lists = full_lists(&replica);
    replica.link.cut();
    server.patch(Kind::Pod, "p", succeeded(server.now()));
    pass(30).await;
    replica.link.mend();
    pass(30).await;
    assert_eq!(replica.status("p").await, "SUCCEEDED (Completed)");
    assert_eq!(full_lists(&replica), lists);
}

#[tokio::test(start_paused = true)]
async fn a_node_that_registers_again_while_its_watch_is_down_is_not_lost() {
    let server = one_task();
    let replica = Replica::start(&server).await;
    server.remove(Kind::Node, NODE);
    pass(1).await;

    replica.link.cut_watches(Kind::Node);
    server.put(node(NODE));
    pass(90).await;
    let task = replica.get_task("p").await.unwrap().task.unwrap();
    assert!(!task.state().is_terminal(), "it ended {:?} ({})", task.state(), task.reason);

    replica.link.mend();
    pass(90).await;
    assert_eq!(replica.status("p").await, "RUNNING");
}

#[tokio::test(start_paused = true)]
async fn a_node_that_stays_gone_is_lost_once_its_watch_is_back() {
    let server = one_task();
    let replica = Replica::start(&server).await;
    server.remove(Kind::Node, NODE);
    pass(1).await;
    replica.link.cut_watches(Kind::Node);
    pass(90).await;
    replica.link.mend();
    pass(90).await;
    assert_eq!(replica.status("p").await, "KILLED (NodeLost)");
}

#[tokio::test(start_paused = true)]
async fn an_ending_during_an_outage_is_read_from_the_backlog() {
    let server = one_task();
    let replica = Replica::start(&server).await;
    replica.link.cut();
    server.patch(Kind::Pod, "p", succeeded(server.now()));
    server.remove(Kind::Pod, "p");
    pass(60).await;
    replica.link.mend();
    pass(30).await;
    assert_eq!(replica.status("p").await, "SUCCEEDED (Completed)");
}

#[tokio::test(start_paused = true)]
async fn an_ending_that_was_compacted_away_is_lost() {
    let server = one_task();
    let replica = Replica::start(&server).await;
    replica.link.cut();
    server.patch(Kind::Pod, "p", succeeded(server.now()));
    server.remove(Kind::Pod, "p");
    server.compact();
    pass(60).await;
    replica.link.mend();
    pass(30).await;
    assert_eq!(replica.get_task("p").await.unwrap().task.unwrap().state(), TaskState::Lost);
}

#[tokio::test(start_paused = true)]
async fn bookmarks_spare_a_quiet_watch_a_second_list() {
    let server = one_task();
    let replica = Replica::start(&server).await;
    let lists = full_lists(&replica);
    server.put(node("other"));
    server.compact();
    pass(120).await;
    assert!(replica.link.sent(Verb::Watch, Kind::Pod).len() >= 5, "each watch ends at its timeout");
    assert_eq!(full_lists(&replica), lists);
}

#[tokio::test(start_paused = true)]
async fn subscribers_hear_of_a_watch_that_has_gone_silent() {
    let server = one_task();
    let replica = Replica::start(&server).await;
    let mut subscriber = replica.subscribe(&[]).await;
    let is_stale = |event: &Event| matches!(event, Event::Heartbeat(heartbeat) if !heartbeat.live);
    assert!(!subscriber.read_for(60).await.iter().any(is_stale));
    replica.link.silence_watches(Kind::Pod);
    assert!(subscriber.read_for(30).await.iter().any(is_stale));
}

#[tokio::test(start_paused = true)]
async fn tasks_end_without_the_right_to_read_nodes() {
    let server = one_task();
    let link = server.link();
    link.inject(Verb::List, Kind::Node, Fault::Refuse(403));
    let replica = Replica::start_with(&server, link, "").await;
    // With no phase to confirm it, only a timer can end this task.
    server.patch(Kind::Pod, "p", exited(0, server.now()));
    pass(60).await;
    assert_eq!(replica.status("p").await, "SUCCEEDED (Completed)");
}

#[tokio::test(start_paused = true)]
async fn only_the_configured_namespaces_and_only_warnings_are_shown() {
    let server = one_task();
    let elsewhere = json!({"metadata": {"namespace": "elsewhere"}});
    let pod = server.get(Kind::Pod, "p").unwrap();
    server.put(task_pod("listed").with(elsewhere.clone()));
    server.put(event(&pod, "Normal", "Pulled", server.now()));
    let replica = Replica::start_with(&server, server.link(), "namespaces: [t]").await;
    server.put(task_pod("watched").with(elsewhere));
    server.put(event(&pod, "Normal", "Started", server.now()));
    server.put(event(&pod, "Warning", "FailedMount", server.now()));
    pass(1).await;

    assert_eq!(replica.pod_names().await, ["p"]);
    let events = replica.get_task("p").await.unwrap().events;
    assert_eq!(Vec::from_iter(events.iter().map(|event| &event.reason)), ["FailedMount"]);
}

#[tokio::test(start_paused = true)]
async fn an_event_about_another_kind_never_counts_for_a_pod() {
    let server = one_task();
    let pod = server.get(Kind::Pod, "p").unwrap();
    let about = |kind: &str, reason| {
        event(&pod, "Warning", reason, server.now()).with(json!({"involvedObject": {"kind": kind}}))
    };
    server.put(about("Certificate", "Evicted"));
    let replica = Replica::start(&server).await;
    server.put(about("Job", "FailedCreate"));
    server.put(about("Job", "Preempting"));
    server.put(about("", "Killing"));
    server.put(about("Pod", "FailedMount"));
    pass(3).await;

    let events = replica.get_task("p").await.unwrap().events;
    assert_eq!(Vec::from_iter(events.iter().map(|event| &event.reason)), ["FailedMount"]);
    server.patch(Kind::Pod, "p", succeeded(server.now()));
    pass(30).await;
    assert_eq!(replica.status("p").await, "SUCCEEDED (Completed)");
}

#[tokio::test(start_paused = true)]
async fn only_a_watch_that_asks_gets_batches_and_those_are_bounded() {
    use podherd::api::{WatchTaskStatesRequest, watch_task_states_response::Event};

    let server = one_task();
    for number in 1..500 {
        server.put(task_pod(&format!("p{number}")));
    }
    let replica = Replica::start(&server).await;
    let messages = async |allow_batches| {
        let request = WatchTaskStatesRequest { allow_batches, ..Default::default() };
        let mut stream = replica.client().watch_task_states(request).await.unwrap().into_inner();
        let mut messages = Vec::new();
        loop {
            let message = stream.message().await.unwrap().unwrap();
            assert!(prost::Message::encoded_len(&message) < 33 << 10);
            match message.event.unwrap() {
                Event::Task(task) => messages.push(vec![task]),
                Event::Batch(batch) => messages.push(batch.tasks),
                _ => return messages,
            }
        }
    };
    let (single, batched) = (messages(false).await, messages(true).await);
    assert!(single.len() == 500 && batched.len() < 10, "{} and {}", single.len(), batched.len());
    assert_eq!(single.concat(), batched.concat());
}
