//! Drains across crashes, replicas, outages and missing permissions.

use std::process::Stdio;

use jiff::Timestamp;
use podherd::api::{DrainStep::*, *};
use serde_json::{Value, json};
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
};
use tonic::Code;

use crate::{drain_rig::*, support::*};

const CONFIG: &str = "{leases: {duration: 4s}, drain: {max_concurrent: 1}}";
const LAST_FORCED: &str = "podherd.dev/drain-last-forced";

/// Two pods that a budget holds for good. Returns once one has been forced, with an hour to go for the other.
async fn force_the_first(site: &Site<'_>, server: &Podherd) -> Value {
    site.service("a", web()).await;
    let second = site.service("b", web()).await;
    site.budget("web", 2, 2).await;
    let mut drain =
        Draining::start(server, DrainNodeRequest { override_budgets: force_every(3600), ..site.request() }).await;
    drain.step(Forced, "a").await;
    second
}

async fn until_driving(server: &Podherd) {
    eventually("the lease", async || (server.metric("podherd_drains_driven").await == 1.0).then_some(())).await;
}

/// Sets the clock of the last forced deletion so that the interval is about to end, and checks that `server` waits for it.
async fn assert_the_interval_holds(site: &Site<'_>, server: &mut Podherd, pod: &Value) {
    let last_forced = async || {
        site.node_now().await["metadata"]["annotations"][LAST_FORCED].as_str().unwrap().parse::<Timestamp>().unwrap()
    };
    until_driving(server).await;
    let hold = site.listed(server).await.unwrap().holds.remove(0);
    assert!(hold.message.contains("interval until"), "{hold:?}");
    assert_eq!(hold.until, Some(timestamp(last_forced().await + jiff::SignedDuration::from_hours(1))));
    site.assert_untouched(pod).await;
    let labels = format!(r#"{{cluster="default",node="{}""#, site.name());
    assert_eq!(server.metric(&format!(r#"podherd_drain_holds{labels},reason="DisruptionBudget"}}"#)).await, 1.0);
    assert!(server.metric(&format!("podherd_drain_age_seconds{labels}")).await >= 1.0);

    let due = Timestamp::now() + jiff::SignedDuration::from_secs(3);
    let moved = due - jiff::SignedDuration::from_hours(1);
    site.cluster.patch(&site.node, json!({"metadata": {"annotations": {LAST_FORCED: moved}}})).await;
    server.logged(|line| line["event"] == "Drained" && line["node"] == site.name()).await;
    assert!(last_forced().await >= due);
    assert!(site.pods().await.is_empty());
}

#[tokio::test]
async fn a_drain_survives_kill_9_with_its_clocks() {
    let cluster = Cluster::own(&[]).await;
    let site = Site::new(&cluster).await;
    let mut server = Podherd::start(&cluster, CONFIG).await;
    let second = force_the_first(&site, &server).await;
    server.kill().await;
    let mut server = Podherd::start(&cluster, CONFIG).await;
    assert_the_interval_holds(&site, &mut server, &second).await;

    // What a crash can leave behind: a mark with no eviction. And what a person can: a damaged clock.
    let site = Site::new(&cluster).await;
    let task = site.task("task", json!({})).await;
    let mut drain =
        Draining::start(&server, DrainNodeRequest { wait_for_tasks: seconds(3600), ..site.request() }).await;
    drain.waits("task", "RunningTask").await;
    server.signal("TERM").await;
    assert_fails(drain.ending().await, Code::Unavailable, "shutting down");
    server.exit_status().await;
    let annotate =
        |object, key: &str, value: &str| cluster.patch(object, json!({"metadata": {"annotations": {key: value}}}));
    annotate(&task, "podherd.dev/ended-by", "drain").await;
    annotate(&site.node, "podherd.dev/drain-started", "last Tuesday").await;
    let restarted = Timestamp::now();
    let mut server = Podherd::start(&cluster, CONFIG).await;
    server.logged(|line| line["annotation"] == "podherd.dev/drain-started").await;
    let started = site.node_now().await["metadata"]["annotations"]["podherd.dev/drain-started"].clone();
    assert!(started.as_str().unwrap().parse::<Timestamp>().unwrap() > restarted);
    assert_eq!(cluster.current(&task).await.unwrap()["metadata"]["annotations"]["podherd.dev/ended-by"], Value::Null);
}

#[tokio::test]
async fn a_second_replica_follows_a_drain_and_takes_it_over() {
    let cluster = Cluster::own(&[]).await;
    let (site, queued) = (Site::new(&cluster).await, Site::new(&cluster).await);
    let mut first = Podherd::start(&cluster, CONFIG).await;
    let second = force_the_first(&site, &first).await;
    let mut other = Podherd::start(&cluster, CONFIG).await;
    let mut attached = Draining::start(&other, site.request()).await;
    assert_eq!(attached.step(Cordoned, "").await.reason, "Attached");
    assert!(attached.waits("b", "DisruptionBudget").await.contains("interval until"));

    first.kill().await;
    assert_the_interval_holds(&site, &mut other, &second).await;
    attached.done().await;
    assert_eq!(attached.pods(Forced), ["b"]);

    // With a lease that outlasts the test, the one that begins this drain keeps it.
    other.kill().await;
    let driver =
        Podherd::start(&cluster, "{leases: {duration: 1h}, drain: {max_concurrent: 1, retry_interval: 1s}}").await;
    let site = Site::new(&cluster).await;
    let policy = deny_evictions(&cluster, &site.service("guarded", json!({})).await).await;
    let denial = Draining::start(&driver, site.request()).await.waits("guarded", "AdmissionDenied").await;
    let pod = queued.service("pod", json!({})).await;
    assert!(
        Draining::start(&driver, queued.request()).await.waits("", "Queued").await.contains("drain.max_concurrent")
    );

    let follower = Podherd::start(&cluster, CONFIG).await;
    let mut followed =
        [Draining::start(&follower, site.request()).await, Draining::start(&follower, queued.request()).await];
    assert_eq!(followed[0].waits("guarded", "AdmissionDenied").await, denial);
    assert_eq!(site.listed(&follower).await.unwrap().holds[0].message, denial);
    followed[1].waits("", "Queued").await;
    assert_eq!(queued.listed(&follower).await.unwrap().state(), DrainState::Queued);
    queued.assert_untouched(&pod).await;
    cluster.delete(&policy, None).await;
    for (drain, pod) in followed.iter_mut().zip(["guarded", "pod"]) {
        drain.done().await;
        assert_eq!(drain.pods(Gone), [pod]);
    }
    let lines = json_lines(&follower.stop_and_read_log().await);
    assert!(!lines.iter().any(|line| line["message"] == "driving a drain" && line["node"] == site.name()));
}

#[tokio::test]
async fn a_drain_names_a_missing_permission_and_sits_out_an_outage() {
    let cluster = Cluster::own(&[]).await;
    let site = Site::new(&cluster).await;
    let rule = |resources: &[&str], verbs: &[&str]| json!({"apiGroups": ["*"], "resources": resources, "verbs": verbs});
    let watching = rule(&["pods", "nodes", "events", "services", "poddisruptionbudgets"], &["get", "list", "watch"]);
    let start_with = async |lease_verbs: &[&str]| {
        let rules = json!([watching, rule(&["nodes"], &["patch"]), rule(&["leases"], lease_verbs)]);
        let token = cluster.token_with(&site.namespace, true, rules).await;
        let kubeconfig = cluster.kubeconfig_with(None, Some(&token));
        Podherd::spawn(kubeconfig.path(), CONFIG, &[]).await.ready().await
    };
    // An answer other than UNAVAILABLE, which a watch that began before the account's rights can cause.
    let call = async |server: &Podherd| {
        let is_settled =
            |status: &tonic::Status| status.code() != Code::Unavailable && status.message().contains("leases");
        eventually("an answer", async || {
            Some(Draining::call(server, site.request()).await).filter(|it| it.as_ref().err().is_none_or(is_settled))
        })
        .await
    };
    for verbs in [["create", "update"], ["get", "update"], ["get", "create"]] {
        assert_fails(call(&start_with(&verbs).await).await.map(drop), Code::PermissionDenied, "needs a Lease");
    }
    assert!(site.is_in_service().await);

    site.service("pod", json!({})).await;
    let mut server = start_with(&["get", "create", "update", "delete"]).await;
    assert!(call(&server).await.unwrap().waits("pod", "Forbidden").await.contains("pods/eviction"));
    server.kill().await;

    let task = site.task("task", json!({})).await;
    let proxy = Proxy::to(cluster.address()).await;
    let kubeconfig = cluster.kubeconfig_with(Some(&proxy.address), None);
    let server = Podherd::spawn(kubeconfig.path(), CONFIG, &[]).await.ready().await;
    let mut drain = Draining::start(&server, site.request()).await;
    drain.waits("task", "RunningTask").await;
    proxy.set(Link::Cut);
    drain.waits("", "CacheStale").await;
    assert_fails(Draining::call(&server, site.request()).await.map(drop), Code::Unavailable, "is down");
    cluster.delete(&task, None).await;
    proxy.set(Link::Open);
    drain.done().await;
}

#[tokio::test]
async fn the_command_reconnects_when_its_replica_goes_and_begins_no_drain_anew() {
    let cluster = Cluster::own(&[]).await;
    let site = Site::new(&cluster).await;
    let task = site.task("task", json!({})).await;
    let mut server = Podherd::start(&cluster, CONFIG).await;
    let address = server.grpc.clone();
    let restart = async || Podherd::spawn(&cluster.kubeconfig, CONFIG, &["--listen", &address]).await.ready().await;
    // Returns once the command has printed its first step.
    let follow = async |more: &[&str]| {
        let mut command = Command::new(BINARY);
        command.args(["drain", site.name(), "--server", &address]).args(more).kill_on_drop(true);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        within("a step", child.stdout.as_mut().unwrap().read_u8()).await.unwrap();
        child
    };
    let outcome = async |child: Child| {
        let output = within("the command", child.wait_with_output()).await.unwrap();
        (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    };

    let (impatient, patient) = (follow(&["--reconnect-timeout", "1s"]).await, follow(&[]).await);
    server.kill().await;
    let (is_success, text) = outcome(impatient).await;
    assert!(!is_success && text.contains("the drain goes on"), "{text}");
    cluster.patch(&site.node, json!({"spec": {"unschedulable": null}})).await;
    let mut server = restart().await;
    let (is_success, text) = outcome(patient).await;
    assert!(!is_success && text.contains("was cancelled"), "{text}");
    assert!(site.node_now().await["spec"]["unschedulable"].is_null());

    let command = follow(&[]).await;
    until_driving(&server).await;
    server.signal("TERM").await;
    server.exit_status().await;
    let _server = restart().await;
    cluster.delete(&task, None).await;
    let (is_success, text) = outcome(command).await;
    assert!(
        is_success && text.contains("reconnecting") && text.contains("the option wait_for_tasks would bound"),
        "{text}"
    );
}
