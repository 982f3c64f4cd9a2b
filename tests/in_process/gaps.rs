//! The times that an answer says it may lack.

use crate::{api_server::START, support::*};

/// Each gap of a report on the last hours, as its cause and the seconds since the test began.
async fn gaps(replica: &Replica, namespace: &str) -> Vec<(String, i64, i64)> {
    let ended_after = Some(timestamp(START - jiff::SignedDuration::from_secs(3600)));
    let request = SummarizeTasksRequest { namespaces: vec![namespace.into()], ended_after, ..Default::default() };
    let gaps = replica.client().summarize_tasks(request).await.unwrap().into_inner().gaps;
    let second = |time: Option<_>| from_timestamp(time.unwrap()).unwrap().duration_since(START).as_secs();
    gaps.into_iter().map(|gap| (gap.cause, second(gap.start), second(gap.end))).collect()
}

async fn causes(replica: &Replica, namespace: &str) -> Vec<String> {
    gaps(replica, namespace).await.into_iter().map(|(cause, ..)| cause).collect()
}

fn come_and_go(server: &ApiServer, name: &str) {
    server.put(task_pod(name));
    server.patch(Kind::Pod, name, succeeded(server.now()));
    server.remove(Kind::Pod, name);
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_a_gap_while_it_lasts_and_none_once_it_is_caught_up_on() {
    for seconds in [30, 300] {
        let server = ApiServer::new();
        let replica = Replica::start(&server).await;
        pass(100).await;
        assert_eq!(gaps(&replica, NAMESPACE).await, [("BeforeStart".into(), -3600, 0)]);

        replica.link.cut();
        come_and_go(&server, "p");
        pass(seconds).await;
        assert_eq!(causes(&replica, NAMESPACE).await, ["BeforeStart", "Behind"]);

        replica.link.mend();
        pass(30).await;
        assert_eq!(causes(&replica, NAMESPACE).await, ["BeforeStart"]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_ending_that_the_api_server_has_forgotten_lies_in_a_gap() {
    let faults: [fn(&Link); 2] = [Link::cut, |link| link.silence_watches(Kind::Pod)];
    for break_watch in faults {
        let server = ApiServer::new();
        let replica = Replica::start(&server).await;
        pass(100).await;
        break_watch(&replica.link);
        come_and_go(&server, "p");
        server.compact();
        pass(100).await;
        replica.link.mend();
        pass(100).await;

        assert!(replica.pod_names().await.is_empty());
        let [_, (cause, start, end)] = &gaps(&replica, NAMESPACE).await[..] else { panic!("there are not two gaps") };
        assert_eq!(cause, "Missed");
        assert!((60..=100).contains(start) && (101..230).contains(end), "from {start} to {end}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_verdict_that_is_dropped_for_a_limit_is_a_gap_of_its_own_namespace() {
    let server = ApiServer::new();
    let replica = Replica::start_with(&server, server.link(), "tasks: {max_retained: 1}").await;
    for name in ["first", "second"] {
        pass(100).await;
        come_and_go(&server, name);
    }
    pass(100).await;

    assert_eq!(gaps(&replica, NAMESPACE).await[1], ("Dropped".into(), -3600, 100));
    assert_eq!(causes(&replica, "other").await, ["BeforeStart"]);
    let listed = replica.client().list_tasks(ListTasksRequest::default()).await.unwrap().into_inner();
    assert_eq!(listed.gaps.last().unwrap().cause, "Dropped");
    let info = replica.client().get_server_info(GetServerInfoRequest::default()).await.unwrap().into_inner();
    assert_eq!(Vec::from_iter(info.clusters[0].gaps.iter().map(|gap| gap.start)), [None, None]);
}

#[tokio::test(start_paused = true)]
async fn an_empty_list_names_the_nodes_that_do_not_exist() {
    let server = ApiServer::new();
    server.put(node(NODE));
    let replica = Replica::start(&server).await;
    let request = ListTasksRequest { nodes: vec![NODE.into(), "typo".into()], ..Default::default() };
    assert_eq!(replica.client().list_tasks(request).await.unwrap().into_inner().unknown_nodes, ["typo"]);
}

#[tokio::test(start_paused = true)]
async fn a_restart_keeps_the_gaps_and_adds_one_only_where_it_cannot_catch_up() {
    let server = ApiServer::new();
    let replica = Replica::start_in(&server, TempDir::new().unwrap(), "").await;
    pass(100).await;
    let data = replica.crash().await;
    come_and_go(&server, "replayed");
    pass(30).await;
    let replica = Replica::start_in(&server, data, "").await;
    pass(100).await;
    assert_eq!(gaps(&replica, NAMESPACE).await, [("BeforeStart".into(), -3600, 0)]);

    let data = replica.crash().await;
    come_and_go(&server, "forgotten");
    server.compact();
    pass(100).await;
    let replica = Replica::start_in(&server, data, "").await;
    pass(100).await;
    let with_one_missed = gaps(&replica, NAMESPACE).await;
    assert_eq!(causes(&replica, NAMESPACE).await, ["BeforeStart", "Missed"]);

    let replica = Replica::start_in(&server, replica.crash().await, "").await;
    assert_eq!(gaps(&replica, NAMESPACE).await, with_one_missed);
}

#[tokio::test(start_paused = true)]
async fn what_is_in_the_history_is_a_gap_only_once_the_history_is_off_or_removed() {
    const KEEPS: &str = "tasks: {retention: 10s}";
    for removes_the_file in [false, true] {
        let server = ApiServer::new();
        let replica = Replica::start_in(&server, TempDir::new().unwrap(), KEEPS).await;
        pass(100).await;
        come_and_go(&server, "p");
        pass(100).await;
        assert_eq!(causes(&replica, NAMESPACE).await, ["BeforeStart"]);

        let data = replica.crash().await;
        if removes_the_file {
            std::fs::remove_file(data.path().join("default.history")).unwrap();
        }
        let replica =
            Replica::start_in(&server, data, if removes_the_file { KEEPS } else { "tasks: {history: 0s}" }).await;
        come_and_go(&server, "later");
        pass(100).await;
        assert_eq!(gaps(&replica, NAMESPACE).await[1], ("Dropped".into(), -3600, 100));
    }
}
