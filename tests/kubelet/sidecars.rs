//! ShutdownSidecar and automatic mode, on real containers. Only the Vault agent is the real program.

use futures::future::join_all;
use podherd::api::{SidecarStep, TaskState};
use serde_json::{Value, json};
use tokio::process::Command;
use tonic::Code;

use crate::{
    sidecar_stand_ins::*,
    support::{pods::*, *},
};

/// For tests of what works, which a slow machine must not fail.
const PATIENT: &str = "sidecars:\n  request_timeout: 20s\n  exit_timeout: 80s\n";

fn annotated(key: &str, value: &str) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}

async fn import_image(arguments: &[&str]) {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/cluster");
    assert!(Command::new(script).arg("import-image").args(arguments).status().await.unwrap().success());
}

#[tokio::test]
async fn a_real_vault_agent_is_stopped_in_an_image_with_no_shell() {
    let yard = Yard::new().await;
    let search_path = required_env("PATH");
    let program = std::env::split_paths(&search_path).map(|it| it.join("vault")).find(|it| it.exists()).unwrap();
    import_image(&["--bare", "podherd.test/vault:1", program.to_str().unwrap()]).await;
    let server = yard.serve(PATIENT).await;

    let stop_agent = async |name: &str, enable_quit: bool| {
        let listener =
            json!({"address": "127.0.0.1:8200", "tls_disable": true, "agent_api": {"enable_quit": enable_quit}});
        let config = json!({"cache": {}, "listener": [{"tcp": listener}]}).to_string();
        let agent = json!({
            "name": "vault-agent", "image": "podherd.test/vault:1", "imagePullPolicy": "Never",
            "args": ["/bin/vault", "agent", "-config=/config/agent.json"],
            "volumeMounts": [{"name": "config", "mountPath": "/config"}],
        });
        let file = json!({"path": "agent.json", "fieldRef": {"fieldPath": "metadata.annotations['agent']"}});
        let volume = json!({"spec": {"volumes": [{"name": "config", "downwardAPI": {"items": [file]}}]}});
        let pod = yard.finished(name, &[agent], merged(volume, annotated("agent", &config))).await;
        let is_up = async || yard.log(&pod, "vault-agent").await.contains("Api Address 1").then_some(());
        eventually("the agent to listen", is_up).await;
        (Shutdown::run(&server, shutdown_of(&pod)).await, pod)
    };
    let ((enabled, pod), (disabled, _)) = tokio::join!(stop_agent("on", true), stop_agent("off", false));
    enabled.assert_stopped(&[("vault-agent", 0)]);
    yard.until_phase(&pod, "Succeeded").await;
    disabled.assert_failed(Code::FailedPrecondition, "QUIT_ENDPOINT_OFF", "vault.hashicorp.com/agent-enable-quit");
    yard.clear().await;
}

#[tokio::test]
async fn each_way_of_stopping_works() {
    let yard = Yard::new().await;
    let directory = tempfile::TempDir::new().unwrap();
    let pilot_agent = directory.path().join("pilot-agent");
    let script = format!("#!/bin/sh\n[ \"$*\" = 'request --debug-port=15020 POST quitquitquit' ] && {QUIT}\n");
    std::fs::write(&pilot_agent, script).unwrap();
    std::fs::set_permissions(&pilot_agent, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    import_image(&["podherd.test/proxyv2:1.20.3-distroless", pilot_agent.to_str().unwrap()]).await;
    let server =
        yard.serve(&format!("{PATIENT}  catalog: [{{name: shipper, containers: [shipper], signal: TERM}}]")).await;

    let custom_port_by_grpcurl = async {
        let proxy = merged(
            obedient("istio-proxy", 15555, "/quitquitquit", 0),
            json!({"args": ["sh", "--statusPort", "15555"]}),
        );
        let pod = yard.finished("custom-port", &[proxy], json!({})).await;
        let request = json!({"namespace": yard.namespace, "pod_name": "custom-port"}).to_string();
        let call = ["-plaintext", "-d", &request, &server.grpc, "podherd.v1.PodLifecycleService/ShutdownSidecar"];
        let output = within("grpcurl", Command::new("grpcurl").args(call).output()).await.unwrap();
        assert!(output.status.success(), "{output:?}");
        let steps = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
        let steps: Vec<_> =
            steps.map(|step| step.unwrap()["step"].as_str().unwrap().replace("SIDECAR_STEP_", "")).collect();
        assert_eq!(steps, ["PLANNED", "REQUESTED", "STOPPED", "DONE"]);
        yard.until_phase(&pod, "Succeeded").await;
    };
    let exec_fallback = async {
        let deaf = merged(
            container("istio-proxy", &until_quit(0)),
            json!({"image": "podherd.test/proxyv2:1.20.3-distroless"}),
        );
        let call = Shutdown::run(&server, shutdown_of(&yard.finished("exec", &[deaf], json!({})).await)).await;
        call.assert_stopped(&[("istio-proxy", 0)]);
        assert!(call.having(SidecarStep::Retrying)[0].message.contains("nothing listens"), "{call}");
        assert!(call.having(SidecarStep::Requested)[1].message.starts_with("exec `pilot-agent"), "{call}");
    };
    let mesh_last = async {
        // It needs the mesh to the end, and says by its exit code whether it had it.
        let flush = "sleep 2; netstat -ltn | grep -q :15020 && exit 0; exit 9";
        let shipper = container("shipper", &format!("trap '{flush}' TERM; sleep 600 & wait"));
        let pod = yard.finished("two", &[shipper, istio()], json!({})).await;
        Shutdown::run(&server, shutdown_of(&pod)).await.assert_stopped(&[("shipper", 0), ("istio-proxy", 0)]);
        yard.until_phase(&pod, "Succeeded").await;
    };
    let dropped_connection = async {
        let pod = yard.finished("drops", &[serving("linkerd-proxy", 4191, "/shutdown", QUIT, 0)], json!({})).await;
        Shutdown::run(&server, shutdown_of(&pod)).await.assert_stopped(&[("linkerd-proxy", 0)]);
    };
    let shared_by_callers_who_hang_up = async {
        let slow = serving("own", 7000, "/quitquitquit", &format!("{ANSWER_200}; sleep 2; {QUIT}"), 0);
        let names = merged(annotated("podherd.dev/sidecars", "own"), annotated("podherd.dev/quit-ports", "own=7000"));
        let pod = yard.finished("shared", &[slow], names).await;
        drop(join_all((0..5).map(|_| Shutdown::begin(&server, shutdown_of(&pod)))).await);
        yard.until_phase(&pod, "Succeeded").await;
        assert_eq!(yard.requests(&pod, "own").await, 1);
    };
    let slow_to_listen = async {
        let late =
            format!("sleep 8; {}{}", listener(3500, "/v1.0/shutdown", &format!("{ANSWER_200}; {QUIT}")), until_quit(0));
        let probe = json!({"exec": {"command": ["test", "-e", "/tmp/never"]}, "periodSeconds": 60});
        let pod = yard
            .finished("late", &[merged(container("daprd", &late), json!({"readinessProbe": probe}))], json!({}))
            .await;
        Shutdown::run(&server, shutdown_of(&pod)).await.assert_stopped(&[("daprd", 0)]);
    };
    let rest_of_the_catalog = async {
        let with_flag = |sidecar, flag| merged(sidecar, json!({"args": ["sh", flag]}));
        let admin_port = json!({"ports": [{"name": "admin", "containerPort": 9902}]});
        let sidecars = [
            obedient("cloud-sql-proxy", 9091, "/quitquitquit", 0),
            with_flag(obedient("alloydb-auth-proxy", 9092, "/quitquitquit", 0), "--admin-port=9092"),
            with_flag(obedient("consul-dataplane", 20600, "/graceful_shutdown", 0), "-graceful-port=20600"),
            obedient("kuma-sidecar", 9901, "/quitquitquit", 0),
            merged(obedient("envoy", 9902, "/quitquitquit", 0), admin_port),
        ];
        let pod = yard.finished("many", &sidecars, json!({})).await;
        let call = Shutdown::run(&server, shutdown_of(&pod)).await;
        assert_eq!(call.having(SidecarStep::Stopped).len(), sidecars.len(), "{call}");
        yard.until_phase(&pod, "Succeeded").await;
    };
    tokio::join!(
        rest_of_the_catalog,
        custom_port_by_grpcurl,
        exec_fallback,
        mesh_last,
        dropped_connection,
        shared_by_callers_who_hang_up,
        slow_to_listen
    );
    assert_eq!(
        server.metric(r#"podherd_sidecar_stops_total{cluster="default",sidecar="istio",result="STOPPED"}"#).await,
        3.0
    );
}

#[tokio::test]
async fn a_sidecar_that_resists_is_an_error_that_says_why() {
    let yard = Yard::new().await;
    let pods = [
        ("stays", vec![serving("cloud-sql-proxy", 9091, "/quitquitquit", ANSWER_200, 0), istio()]),
        ("hangs", vec![serving("envoy", 9901, "/quitquitquit", "sleep 600", 0)]),
        ("closed", vec![container("cloud-sql-proxy", UNTIL_TERM)]),
        ("no-program", vec![container("istio-proxy", UNTIL_TERM)]),
    ];
    let pods = join_all(pods.iter().map(|(name, sidecars)| yard.finished(name, sidecars, json!({})))).await;
    let patient = yard.serve("sidecars: {exit_timeout: 2s, request_timeout: 15s}").await;
    let hasty = yard.serve("sidecars: {request_timeout: 4s}").await;
    let server_for = |pod| if name(pod) == "hangs" { &hasty } else { &patient };
    let calls = join_all(pods.iter().map(|pod| Shutdown::run(server_for(pod), shutdown_of(pod)))).await;

    calls[0].assert_failed(Code::DeadlineExceeded, "SIDECAR_STILL_RUNNING", "said yes, but still runs");
    assert_eq!(yard.requests(&pods[0], "istio-proxy").await, 0, "a sidecar that still runs keeps its mesh");
    calls[1].assert_failed(Code::DeadlineExceeded, "QUIT_TIMED_OUT", "no answer in 4s");
    assert_eq!(calls[1].having(SidecarStep::Requested).len(), 3);
    assert_ne!(yard.requests(&pods[1], "envoy").await, 0);
    calls[2].assert_failed(Code::FailedPrecondition, "QUIT_ENDPOINT_OFF", "the flag --quitquitquit");
    calls[3].assert_failed(Code::FailedPrecondition, "QUIT_ENDPOINT_OFF", "the image has no such program");
    yard.clear().await;
}

#[tokio::test]
async fn stopping_a_sidecar_never_changes_the_verdict() {
    let yard = Yard::new().await;
    let server = yard.serve(PATIENT).await;
    let stop = async |name: &str, policy: &str, script: &str, sidecar_code: i32| {
        let proxy = obedient("istio-proxy", 15020, "/quitquitquit", sidecar_code);
        let pod = yard.create(name, script, &[proxy], json!({"spec": {"restartPolicy": policy}})).await;
        yard.until_held(&pod).await;
        (Shutdown::run(&server, shutdown_of(&pod)).await, pod)
    };
    let (good, bad, again) = tokio::join!(
        stop("good", "Never", "true", 7),
        stop("bad", "Never", "exit 3", 0),
        stop("again", "OnFailure", "true", 7)
    );
    good.0.assert_stopped(&[("istio-proxy", 7)]);
    bad.0.assert_stopped(&[("istio-proxy", 0)]);
    again.0.assert_failed(Code::FailedPrecondition, "SIDECAR_RESTARTS", "exited with code 7");
    tokio::join!(yard.until_phase(&good.1, "Failed"), yard.until_phase(&bad.1, "Failed"));

    // A podherd that sees only the aftermath agrees.
    for server in [server, yard.serve("").await] {
        for (name, state, code) in
            [("good", TaskState::Succeeded, 0), ("bad", TaskState::Failed, 3), ("again", TaskState::Succeeded, 0)]
        {
            let task = Watcher::synced(&server, in_namespace(&yard.namespace)).await.verdict(name).await;
            assert_eq!((task.state(), task.exit_code), (state, Some(code)), "{name}");
        }
    }
    yard.clear().await;
}

#[tokio::test]
async fn the_sweep_frees_thirty_finished_pods_and_spares_working_ones() {
    let yard = Yard::new().await;
    let xcom = container("airflow-xcom-sidecar", UNTIL_TERM);
    let spared = [
        yard.create("restarting", "exit 1", &[istio()], json!({"spec": {"restartPolicy": "OnFailure"}})).await,
        yard.create("xcom", "true", &[xcom, istio()], json!({})).await,
        yard.create("opted-out", "true", &[istio()], annotated("podherd.dev/auto-shutdown-sidecars", "false")).await,
    ];
    let mut finished = Vec::new();
    // In batches, so that no one wait depends on the whole node's speed.
    for batch in 0..3 {
        let create = async |index| yard.finished(&format!("done-{batch}-{index}"), &[istio()], json!({})).await;
        finished.extend(join_all((0..10).map(create)).await);
    }
    join_all(spared.iter().map(|pod| yard.until_held(pod))).await;

    let flags = ["--namespace", &yard.namespace, "--auto-shutdown-sidecars"];
    let server = Podherd::spawn(&yard.cluster.kubeconfig, PATIENT, &flags).await.ready().await;
    for pod in &finished {
        yard.until_phase(pod, "Succeeded").await;
    }
    // This one is freed on a change, after everything that the sweep found.
    yard.until_phase(&yard.create("later", "true", &[istio()], json!({})).await, "Succeeded").await;

    for pod in &spared {
        assert_eq!(yard.requests(pod, "istio-proxy").await, 0, "{}", name(pod));
    }
    let audited =
        || json_lines(&server.log_so_far()).iter().filter(|line| line["action"] == "shutdown_sidecars").count();
    eventually("an audit line for each pod", async || (audited() == 31).then_some(())).await;
    assert_eq!(server.metric("podherd_sidecar_resisting_pods").await, 0.0);
    yard.clear().await;
}
