//! The decisions, from a pod's JSON to the steps of a dry run.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::plan::{Input, ShutdownPlan, SidecarDecision, methods::Method, quitting::QuitAttempts, shutdown_steps};
use crate::{
    api::ContainerRole,
    app::config::{Config, decoder},
    cluster::wire::Encoded,
    error::{Error, Result},
    model::{Pod, Reply},
};

const SHIPPER: &str = "sidecars: {catalog: [{name: shipper, containers: [shipper], signal: TERM}]}";

/// A pod whose `main` has exited 0, and whose `sidecars` run.
fn finished(sidecars: &[Value]) -> Value {
    let running = |sidecar: &Value| json!({"name": sidecar["name"], "state": {"running": {}}});
    let main = json!({"name": "main", "state": {"terminated": {"exitCode": 0}}});
    let containers = [&[named("main")], sidecars].concat();
    json!({
        "metadata": {"name": "pod", "namespace": "test", "uid": "1"},
        "spec": {"restartPolicy": "Never", "containers": containers},
        "status": {"phase": "Running", "containerStatuses": Vec::from_iter([main].into_iter().chain(sidecars.iter().map(running)))},
    })
}

fn named(name: &str) -> Value {
    json!({"name": name})
}

/// Sets the value at a path such as `spec/containers/1/image`.
fn with(mut pod: Value, path: &str, value: Value) -> Value {
    *path.split('/').fold(&mut pod, |at, key| match key.parse::<usize>() {
        Ok(index) => &mut at[index],
        Err(_) => &mut at[key],
    }) = value;
    pod
}

fn judge<T>(config: &str, pod: &Value, ask: impl FnOnce(Input<'_>) -> T) -> T {
    let config = Config::parse(config).unwrap();
    let (rules, catalog, text) = (config.rules().unwrap(), config.catalog().unwrap(), pod.to_string());
    let pod: Pod = decoder(&rules).decode(&Encoded::json(serde_json::from_str(&text).unwrap())).unwrap();
    let (manifest, roles) = (serde_json::from_str(&text).unwrap(), rules.roles(&pod, rules.profile_for(&pod)));
    ask(Input { pod: &pod, manifest: &manifest, roles, catalog: &catalog })
}

fn plan(config: &str, pod: &Value) -> Result<ShutdownPlan> {
    judge(config, pod, |input| input.plan(&[]).map_err(Error::from))
}

/// What a dry run says.
fn said(config: &str, pod: &Value) -> String {
    match plan(config, pod) {
        Ok(plan) => shutdown_steps::of_plan(&plan, Timestamp::UNIX_EPOCH)
            .map(|step| format!("{}: {}\n", step.container, step.message))
            .collect(),
        Err(error) => format!("{}: {error}", error.reason),
    }
}

#[track_caller]
fn assert_says(config: &str, pod: &Value, start: &str) {
    let said = said(config, pod);
    assert!(said.starts_with(start), "wanted {start:?}, got {said:?}");
}

/// What would really be sent to the first sidecar.
fn requests(pod: &Value) -> Vec<String> {
    let describe = |method: &Method| match method {
        Method::Post { address, .. } => format!("{}{}", address.port, address.path),
        Method::Exec { command, .. } => command.join(" "),
    };
    plan("", pod).unwrap()[0].1.target().unwrap().methods.iter().map(describe).collect()
}

#[test]
fn each_built_in_entry_has_its_endpoint() {
    for (sidecar, request) in [
        (json!({"name": "proxy", "image": "gcr.io/istio-release/proxyv2:1.20"}), "15020/quitquitquit"),
        (json!({"name": "linkerd-proxy", "ports": [{"name": "linkerd-admin", "containerPort": 5}]}), "5/shutdown"),
        (json!({"name": "db", "image": "gcr.io/cloud-sql-connectors/cloud-sql-proxy:2"}), "9091/quitquitquit"),
        (json!({"name": "cloud-sql-proxy", "command": ["sh", "-c", "p --admin-port '6'; true"]}), "6/quitquitquit"),
        (
            json!({"name": "alloydb-proxy", "env": [{"name": "ALLOYDB_PROXY_ADMIN_PORT", "value": "7"}]}),
            "7/quitquitquit",
        ),
        (named("vault-agent"), "8200/agent/v1/quit"),
        (
            json!({"name": "daprd", "args": ["--dapr-http-port=$(P)"], "env": [{"name": "P", "value": "8"}]}),
            "8/v1.0/shutdown",
        ),
        (json!({"name": "consul-dataplane-web", "args": ["-graceful-port=20600"]}), "20600/graceful_shutdown"),
        (json!({"name": "consul-dataplane", "args": ["-graceful-shutdown-path", "/bye"]}), "20300/bye"),
        (named("kuma-sidecar"), "9901/quitquitquit"),
        (named("envoy"), "9901/quitquitquit"),
    ] {
        assert_eq!(requests(&finished(&[sidecar]))[0], request);
    }
}

#[test]
fn each_source_of_istios_port_overrides_the_one_before() {
    let mut pod = finished(&[named("istio-proxy")]);
    let env = json!([{"name": "PROXY_CONFIG", "value": r#"{"statusPort": 1}"#}]);
    for (path, value, port) in [
        ("spec/containers/1/args", json!(["--statusPortal=9"]), 15020),
        ("spec/containers/1/env", env, 1),
        ("metadata/annotations", json!({"proxy.istio.io/config": "concurrency: 2"}), 1),
        ("metadata/annotations", json!({"proxy.istio.io/config": "concurrency: 2\nstatusPort: 2"}), 2),
        (
            "metadata/annotations",
            json!({"proxy.istio.io/config": "statusPort: 2", "status.sidecar.istio.io/port": "3"}),
            3,
        ),
        ("spec/containers/1/args", json!(["--statusPort", "4"]), 4),
        ("spec/containers/1/args", json!(["--statusPort", "4", "--statusPort=5"]), 5),
        ("metadata/annotations", json!({"podherd.dev/quit-ports": "other=9, istio-proxy=6"}), 6),
    ] {
        pod = with(pod, path, value);
        let exec = format!("pilot-agent request --debug-port={port} POST quitquitquit");
        assert_eq!(requests(&pod), [format!("{port}/quitquitquit"), exec]);
    }
}

#[test]
fn values_from_the_manifest_are_checked_and_never_shown() {
    let consul = |args: Value| finished(&[json!({"name": "consul-dataplane", "args": args})]);
    let valid = consul(json!(["-graceful-port=31337", "-graceful-shutdown-path=/SECRET"]));
    let expected = "POST the path in the flag --graceful-shutdown-path on the port in the flag --graceful-port\n";
    assert_eq!(said("", &valid), format!("consul-dataplane: {expected}"));

    let path = |value| json!([{"name": "DP_GRACEFUL_SHUTDOWN_PATH", "value": value}]);
    let mut pods =
        Vec::from(["SECRET", "0", "65536", "-1", ""].map(|port| consul(json!([format!("-graceful-port={port}")]))));
    let injections = ["/SECRET HTTP/1.1\r\nA: b", "http://SECRET/", "*", "/SECRET\0", ""];
    pods.extend(injections.map(|text| with(consul(json!([])), "spec/containers/1/env", path(text))));
    for pod in pods {
        let said = said("", &pod);
        assert!(said.starts_with("NO_WAY_TO_STOP") && !said.contains("SECRET"), "{said}");
    }
}

#[test]
fn nothing_is_stopped_while_work_remains() {
    let meshed = || finished(&[named("istio-proxy")]);
    let main_is = |state| with(meshed(), "status/containerStatuses/0/state", state);
    let failed = || main_is(json!({"terminated": {"exitCode": 1}}));
    let argo = json!({"workflows.argoproj.io/workflow": "w"});
    for (pod, why) in [
        (main_is(json!({"running": {}})), "main container main still runs"),
        (main_is(json!({"waiting": {}})), "main container main has not started"),
        (with(failed(), "spec/restartPolicy", json!("OnFailure")), "main container main will be restarted"),
        (
            finished(&[named("airflow-xcom-sidecar"), named("envoy")]),
            "helper container airflow-xcom-sidecar still runs",
        ),
        (with(finished(&[named("wait"), named("envoy")]), "metadata/labels", argo), "helper container wait still runs"),
        (
            with(meshed(), "metadata/annotations", json!({"podherd.dev/main-container": "*"})),
            "main container istio-proxy",
        ),
    ] {
        assert_says("", &pod, &format!("WORK_NOT_DONE: the {why}"));
    }
    assert_says("", &failed(), "istio-proxy: POST");
}

#[test]
fn an_unknown_container_keeps_the_others_until_it_has_a_port() {
    let annotated = |ports| {
        let annotations = json!({"podherd.dev/sidecars": "uploader", "podherd.dev/quit-ports": ports});
        with(finished(&[named("istio-proxy"), named("uploader")]), "metadata/annotations", annotations)
    };
    assert_says("", &annotated(""), "SIDECAR_UNKNOWN: uploader has not ended");
    let only_the_mesh = judge("", &annotated(""), |input| input.plan(&["istio-proxy".into()]).map_err(Error::from));
    assert_eq!(only_the_mesh.err().map(|error| error.reason), Some("SIDECAR_UNKNOWN"));
    assert_says("", &annotated("uploader=rm -rf"), "NO_WAY_TO_STOP: uploader can't be stopped: its item in");
    assert_says("", &annotated("uploader=81"), "uploader: POST /quitquitquit on port 81\nistio-proxy: POST");
}

#[test]
fn a_sidecar_that_would_come_back_or_is_too_old_is_refused() {
    let rule = |action, operator| json!([{"action": action, "exitCodes": {"operator": operator, "values": [9]}}]);
    for (path, value, start) in [
        ("spec/restartPolicy", json!("Always"), "SIDECAR_RESTARTS"),
        ("spec/containers/1/restartPolicy", json!("Always"), "SIDECAR_RESTARTS"),
        ("spec/containers/1/restartPolicyRules", rule("Restart", "NotIn"), "SIDECAR_RESTARTS"),
        ("spec/containers/1/restartPolicyRules", rule("RestartAllContainers", "In"), "SIDECAR_RESTARTS"),
        ("spec/containers/1/restartPolicyRules", rule("Restart", "In"), "istio-proxy: POST"),
        ("spec/containers/1/image", json!("istio/proxyv2:1.2.4"), "SIDECAR_TOO_OLD: istio-proxy is Istio 1.2.4"),
    ] {
        assert_says("", &with(finished(&[named("istio-proxy")]), path, value), start);
    }
}

#[test]
fn a_native_sidecar_is_left_to_the_kubelet() {
    let native = json!([{"name": "istio-proxy", "restartPolicy": "Always"}]);
    assert_says("", &with(finished(&[]), "spec/initContainers", native), "istio-proxy: it is a native sidecar");
}

#[test]
fn a_sidecar_that_exits_by_itself_is_skipped_and_keeps_no_other_alive() {
    let skipped = "gke-gcsfuse-sidecar: it exits by itself once the pod's other containers have ended\n";
    assert_eq!(said("", &finished(&[named("gke-gcsfuse-sidecar")])), skipped);
    let meshed = finished(&[named("envoy"), named("gke-gcsfuse-sidecar")]);
    assert_eq!(said("", &meshed), format!("{skipped}envoy: POST /quitquitquit on port 9901\n"));
    let overridden = "sidecars: {catalog: [{name: gcsfuse, exits_by_itself: false, signal: TERM}]}";
    assert_says(overridden, &meshed, "gke-gcsfuse-sidecar: SIGTERM");
}

#[test]
fn an_awaited_helper_is_never_stopped_even_if_the_catalog_knows_it() {
    let config = "sidecars: {catalog: [{name: copilot, containers: ['flyte-copilot-*'], signal: TERM}]}";
    let flyte = |pod| with(pod, "metadata/labels", json!({"flyte.org/managed": "true"}));
    let by_name = |pod: &Value| judge(config, pod, |input| input.plan(&["flyte-copilot-uploader".into()]));

    let regular = flyte(finished(&[named("flyte-copilot-uploader"), named("envoy")]));
    assert_says(config, &regular, "WORK_NOT_DONE: the helper container flyte-copilot-uploader still runs");
    assert_eq!(by_name(&regular).err().map(|failure| failure.reason), Some(super::ShutdownReason::NotASidecar));

    let uploader = json!([{"name": "flyte-copilot-uploader", "restartPolicy": "Always"}]);
    let native = with(flyte(finished(&[named("envoy")])), "spec/initContainers", uploader);
    assert_says(config, &native, "flyte-copilot-uploader: it is a native sidecar");
    assert!(by_name(&native).unwrap().iter().all(|(_, decision)| decision.target().is_none()));
}

#[test]
fn nothing_is_sent_that_could_reach_the_node_or_another_container() {
    let sharing = |sidecar, field: &str| with(finished(&[named(sidecar)]), &format!("spec/{field}"), json!(true));
    let refused = |sidecar, what| format!("NO_WAY_TO_STOP: {sidecar} can't be stopped: the pod has {what}");
    assert_says("", &sharing("istio-proxy", "hostNetwork"), &refused("istio-proxy", "hostNetwork"));
    assert_says(SHIPPER, &sharing("shipper", "hostPID"), &refused("shipper", "hostPID"));
    assert_says(SHIPPER, &sharing("shipper", "shareProcessNamespace"), &refused("shipper", "hostPID or share"));
    assert_eq!(said("", &sharing("istio-proxy", "hostPID")), "istio-proxy: POST /quitquitquit on port 15020\n");
    let with_signal = "sidecars: {catalog: [{name: istio, signal: INT}]}";
    assert_eq!(
        said(with_signal, &sharing("istio-proxy", "hostNetwork")),
        "istio-proxy: SIGINT to PID 1 through `sh`\n"
    );
}

#[test]
fn programs_that_can_be_the_work_itself_stay_main() {
    let images = ["hashicorp/vault:2", "envoyproxy/envoy:v1", "hashicorp/consul:1", "istio/istioctl:1", "a/proxy:1"];
    for work in images.map(|image| json!({"name": "work", "image": image})).into_iter().chain([named("vault")]) {
        let mains = judge("", &finished(&[work]), |input| input.roles.having(ContainerRole::Main).count());
        assert_eq!(mains, 2);
    }
}

#[test]
fn a_bad_configuration_names_its_fault() {
    for (section, problem) in [
        ("catalog: [{name: a, signal: TERM}]", "needs `containers` or `images`"),
        ("catalog: [{name: a, containers: [a], exec: []}]", "needs `http`, `exec` or `signal`"),
        ("catalog: [{name: a, containers: [a], exec: ['{port}']}]", "so it needs `http`"),
        ("catalog: [{name: envoy}, {name: envoy}]", "given twice"),
        ("catalog: [{name: envoy, http: {port: 1, path: quit}}]", "must begin with '/'"),
        ("catalog: [{name: envoy, http: {port: 1, port_from: [arg]}}]", "must be flag:NAME"),
        ("catalog: [{name: envoy, signal: KILL}]", "TERM"),
        ("auto: {profiles: [sprak]}", "no profile \"sprak\""),
        ("tries: 0", "nonzero"),
    ] {
        let error = Config::parse(&format!("sidecars: {{{section}}}")).unwrap_err().to_string();
        assert!(error.contains(problem), "{section}: {error}");
    }
}

/// Istio's two methods get `replies` in turn, and it never exits. Gives the waits in seconds, and the error's reason.
fn endure(replies: &[Reply], is_starting: bool) -> (Vec<f64>, Option<&'static str>) {
    let config = super::SidecarConfig::default();
    let SidecarDecision::Stop(target) = plan("", &finished(&[named("istio-proxy")])).unwrap().remove(0).1 else {
        panic!()
    };
    let mut attempts = QuitAttempts::new(&config, target);
    let waits = replies.iter().map(|reply| {
        assert!(attempts.next_method().is_ok(), "it gave up before {reply:?}");
        attempts.note(Ok(*reply), is_starting).0.as_secs_f64()
    });
    (waits.collect(), attempts.next_method().err().map(|failure| failure.reason.into_str()))
}

#[test]
fn tries_are_spent_only_on_methods_that_can_still_work() {
    use Reply::*;
    let http = |code: u16| Http(code.try_into().unwrap());
    let deaf = [NothingListens, NoSuchCommand, NothingListens, NothingListens];
    assert_eq!(endure(&deaf, false), (vec![0.0, 0.5, 0.5, 5.0], Some("QUIT_ENDPOINT_OFF")));
    assert_eq!(endure(&deaf, true), (vec![0.0, 0.5, 0.5, 0.5], None));
    assert_eq!(endure(&[http(404), NoSuchCommand], true), (vec![0.0, 0.0], Some("QUIT_ENDPOINT_OFF")));
    assert_eq!(endure(&[http(404), Exited(0)], false), (vec![0.0, 30.0], Some("SIDECAR_STILL_RUNNING")));
    let draining = [Dropped, NoSuchCommand, http(503), TimedOut];
    assert_eq!(endure(&draining, false), (vec![5.0, 0.5, 0.5, 30.0], Some("QUIT_TIMED_OUT")));
}
