//! How the command line reaches podherd, and whom it gives the user's credentials. There is no kubelet, so the
//! port-forward itself is left to that tier.

use serde_json::{Value, json};

use crate::support::{
    command::*,
    pods::{merged, running, status, task_on},
    *,
};

/// A podherd on one namespace, with authentication and TLS, that accepts the certificate `alice`.
struct Stage {
    cluster: Cluster,
    namespace: String,
    files: Files,
    server: Podherd,
}

impl Stage {
    async fn new(more_tls: Value) -> Self {
        let (cluster, files) = (Cluster::shared().await, Files::new());
        let namespace = cluster.new_namespace().await;
        for name in ["server", "alice", "stranger"] {
            files.issue(name, "127.0.0.1");
        }
        let tls = merged(merged(files.server_tls(), json!({"client_ca_file": files.path("alice-ca.pem")})), more_tls);
        let config = json!({"auth": {"enabled": true, "cache_for": "100ms"}, "tls": tls});
        let server = Podherd::confined(&cluster, &namespace, &config.to_string()).await;
        Self { cluster, namespace, files, server }
    }

    /// The flags that name the server, and a context with this user.
    fn flags_for(&self, user: Value) -> String {
        let kubeconfig = self.files.kubeconfig(&self.cluster, user, json!({}));
        let authority = self.files.path("server-ca.pem");
        format!("--server {} --ca-file {authority} --kubeconfig {kubeconfig}", self.server.grpc)
    }

    async fn info_as(&self, user: Value) -> Ran {
        run(&format!("info {}", self.flags_for(user))).await
    }

    fn plugin(&self, script: &str) -> Value {
        let arguments = ["-c", script, &self.files.path("plugin")];
        json!({"exec": {"apiVersion": EXEC_VERSION, "command": "sh", "args": arguments, "interactiveMode": "Never"}})
    }

    fn let_plugin_give(&self, status: Value) {
        let answer = json!({"apiVersion": EXEC_VERSION, "kind": "ExecCredential", "status": status});
        self.files.write("plugin", &answer.to_string());
    }
}

const EXEC_VERSION: &str = "client.authentication.k8s.io/v1";

#[tokio::test]
async fn a_tls_mismatch_names_the_flag() {
    let Stage { cluster, namespace, files, server } = &Stage::new(json!({"require_client_cert": true})).await;
    let plain = Podherd::confined(cluster, namespace, "").await;
    let trusting = |name: &str| format!("--ca-file {}", files.path(&format!("{name}-ca.pem")));
    let presenting =
        |name: &str| format!("{} --cert-file {1}.pem --key-file {1}.key", trusting("server"), files.path(name));
    for (address, flags, advice) in [
        (&server.grpc, String::new(), "If it uses TLS, pass --ca-file"),
        (&plain.grpc, trusting("server"), "If it does not, leave out"),
        (&plain.admin, String::new(), "is that podherd's gRPC port"),
        (
            &format!("https://{}", server.grpc),
            String::new(),
            "the system's store signed its certificate; pass --ca-file",
        ),
        (&server.grpc, trusting("stranger"), "stranger-ca.pem signed its certificate; pass --ca-file"),
        (&server.grpc.replace("127.0.0.1", "localhost"), trusting("server"), "pass --tls-server-name"),
        (&server.grpc, trusting("server"), "pass --cert-file and --key-file"),
        (&server.grpc, presenting("stranger"), "it hung up at the client certificate"),
        (&server.grpc, format!("--ca-file {}", files.path("server.key")), "has no CA certificate"),
    ] {
        run(&format!("info --server {address} {flags}")).await.assert_fails(advice);
    }
    run(&format!("info --server {} {}", server.grpc, presenting("alice"))).await.assert_prints("live");
}

#[tokio::test]
async fn a_contexts_credentials_are_passed_on_or_the_user_is_told_why_not() {
    let stage = Stage::new(json!({})).await;
    let (files, token) = (&stage.files, stage.cluster.token_with(&stage.namespace, false, json!([])).await);
    let certificate = |name: &str| {
        let path = files.path(name);
        json!({"client-certificate": format!("{path}.pem"), "client-key": format!("{path}.key")})
    };
    stage.let_plugin_give(json!({"token": token}));
    let plugin = stage.plugin(r#"echo run >>"$0.runs"; cat "$0""#);
    let token_file = files.write("token", &format!("{token}\n"));
    for user in [json!({"token": token}), json!({"tokenFile": token_file}), plugin, certificate("alice")] {
        stage.info_as(user).await.assert_prints("live");
    }
    assert_eq!(files.read("plugin.runs"), "run\n");

    let impersonating = json!({"token": token, "as": "intern"});
    for (user, advice) in [
        (certificate("stranger"), "logs in with a client certificate, and this podherd accepts none from its CA"),
        (json!({"username": "u", "password": "s3cret"}), "has no token or client certificate"),
        (json!({"token": "s3cret"}), "does not accept the token of the context test"),
        (json!({"token": "s3cret\u{1}"}), "has characters that no token has"),
        (stage.plugin("echo s3cret; exit 1"), "the plug-in"),
        (impersonating.clone(), "impersonates \"intern\""),
        (json!({"token": token, "as-groups": ["interns"]}), "impersonates \"interns\""),
    ] {
        let ran = stage.info_as(user).await;
        ran.assert_fails(advice);
        assert!(!ran.stderr.contains("s3cret"), "{ran:?}");
    }
    run(&format!("info {} --token-file {token_file}", stage.flags_for(impersonating))).await.assert_prints("live");
}

#[tokio::test]
async fn a_watch_outlives_its_plugins_token() {
    let stage = Stage::new(json!({})).await;
    let Stage { cluster, namespace, .. } = &stage;
    let other = cluster.new_namespace().await;
    let first = cluster.token_with(&other, true, rules(&["watch pods", "list pods"])).await;
    let second = cluster.token_with(namespace, false, rules(&["watch pods"])).await;
    stage.let_plugin_give(json!({"token": first}));
    let flags = stage.flags_for(stage.plugin(r#"cat "$0""#));
    eventually("the rights", async || (run(&format!("get {flags}")).await.status == 0).then_some(())).await;
    let mut watch = LongCommand::start(&format!("watch {flags}"));
    watch.until("synced").await;

    stage.let_plugin_give(json!({"token": second}));
    cluster.request("DELETE", &format!("/api/v1/namespaces/{other}/serviceaccounts"), &Value::Null).await;
    // Only a second stream syncs again.
    watch.until("synced").await;
    cluster.create(&task_on("nowhere", namespace, "later")).await;
    watch.until("later").await;
}

#[tokio::test]
async fn a_contexts_token_needs_tls_and_a_server_that_a_flag_names() {
    let (cluster, files) = (Cluster::shared().await, Files::new());
    let namespace = cluster.new_namespace().await;
    let server = Podherd::confined(&cluster, &namespace, "auth: {enabled: true}").await;
    let token = cluster.token_with(&namespace, false, json!([])).await;
    let info = format!("info --kubeconfig {}", files.kubeconfig(&cluster, json!({"token": token}), json!({})));

    run(&format!("{info} --server {}", server.grpc)).await.assert_fails("has no TLS, so yours was not sent");
    server.until_logged("send a Kubernetes token").await;
    run(&format!("{info} --server {} --insecure", server.grpc)).await.assert_prints("live");
    let with_variable = Ran::from(command(&info).arg("--insecure").env("PODHERD_SERVER", &server.grpc)).await;
    with_variable.assert_fails("found no podherd to use");
    run(&format!("{info} --context other")).await.assert_fails("has no context \"other\"");
}

#[tokio::test]
async fn lists_keep_to_the_contexts_namespace_unless_told_otherwise() {
    let (cluster, files) = (Cluster::shared().await, Files::new());
    let (own, other) = (cluster.new_namespace().await, cluster.new_namespace().await);
    for (node, namespace, name) in [("a", &own, "own-a"), ("b", &own, "own-b"), ("a", &other, "other-a")] {
        cluster.create(&task_on(node, namespace, name)).await;
    }
    let server = Podherd::spawn(&cluster.kubeconfig, "", &["-n", &own, "-n", &other]).await.ready().await;
    let kubeconfig = files.kubeconfig(&cluster, json!({}), json!({"namespace": own}));
    let flags = format!("--server {} --kubeconfig {kubeconfig}", server.grpc);
    for (words, wanted) in [
        ("", &["own-a", "own-b"][..]),
        ("-A", &["other-a", "own-a", "own-b"]),
        (&format!("-n {other}"), &["other-a"]),
        ("node/a", &["other-a", "own-a"]),
        (&format!("nodes/a -n {own}"), &["own-a"]),
    ] {
        let ran = run(&format!("get {words} {flags}")).await;
        let mut names = Vec::from_iter(ran.stdout.lines().skip(1).filter_map(|line| line.split_whitespace().nth(1)));
        names.sort_unstable();
        assert_eq!(names, wanted, "{words}: {ran:?}");
    }
    assert!(run(&format!("get --state failed {flags}")).await.stderr.contains("-A looks in all"));
    run(&format!("get other-a {flags}")).await.assert_fails("NotFound");
    run(&format!("get other-a -A {flags}")).await.assert_prints("other-a");
    run(&format!("kill node/a {flags}")).await.assert_fails("name one pod");
}

/// A Service with the chart's name and labels. Whoever gets as far as "no ready pod" has chosen it.
async fn install_service(cluster: &Cluster, namespace: &str) {
    let labels = json!({"app.kubernetes.io/name": "podherd"});
    let metadata = json!({"namespace": namespace, "name": "podherd", "labels": labels});
    let spec = json!({"selector": labels, "ports": [{"name": "tls", "port": 50051}]});
    cluster.create(&json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})).await;
}

/// No other test may make the namespace `podherd`.
#[tokio::test]
async fn only_a_podherd_that_is_named_or_that_no_tenant_could_have_made_is_used() {
    let (cluster, files) = (Cluster::shared().await, Files::new());
    let tenant = cluster.new_namespace().await;
    let reader = ["get services", "list pods"];
    let token_with = async |more: &[&str]| cluster.token_with(&tenant, true, rules(&[&reader, more].concat())).await;
    let user = token_with(&[]).await;
    let creator = token_with(&["create namespaces"]).await;
    let admin = token_with(&["get clusterrolebindings.rbac.authorization.k8s.io"]).await;
    let get = async |token: &str, context: &Value, flags: &str| {
        let kubeconfig = files.kubeconfig(&cluster, json!({"token": token}), context.clone());
        run(&format!("get --kubeconfig {kubeconfig} {flags}")).await
    };
    let chosen = |namespace: &str| format!("the Service {namespace}/podherd has no ready pod");
    let (anywhere, in_tenant) = (&json!({}), &json!({"namespace": tenant}));
    install_service(&cluster, &tenant).await;
    eventually("the rights", async || get(&admin, anywhere, "").await.stderr.contains("there is no").then_some(()))
        .await;

    get(&user, anywhere, "").await.assert_fails("there is no Service podherd/podherd. Name the one");
    get(&user, in_tenant, "").await.assert_fails("anyone who works in that namespace could have made it");
    get(&admin, in_tenant, "").await.assert_fails("it lacks the chart's ClusterRoleBinding");
    get(&user, anywhere, &format!("--service {tenant}")).await.assert_fails(&chosen(&tenant));
    let extension = json!({"extensions": [{"name": "podherd.dev", "extension": {"service": tenant}}]});
    get(&user, &extension, "").await.assert_fails(&chosen(&tenant));

    let rbac = "rbac.authorization.k8s.io";
    let binding = json!({
        "apiVersion": format!("{rbac}/v1"), "kind": "ClusterRoleBinding", "metadata": {"name": format!("{tenant}:podherd")},
        "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": "system:auth-delegator"},
        "subjects": [{"kind": "ServiceAccount", "name": "podherd", "namespace": tenant}],
    });
    cluster.create(&binding).await;
    get(&admin, in_tenant, "").await.assert_fails(&chosen(&tenant));

    cluster.create(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "podherd"}})).await;
    install_service(&cluster, "podherd").await;
    get(&user, in_tenant, "").await.assert_fails(&chosen("podherd"));
    get(&creator, anywhere, "").await.assert_fails("users of this cluster can create namespaces");
    get(&admin, anywhere, "").await.assert_fails("it lacks the chart's ClusterRoleBinding podherd:podherd");

    let labels = json!({"metadata": {"labels": {"app.kubernetes.io/name": "podherd"}}});
    let pod = cluster.create(&merged(task_on("nowhere", "podherd", "podherd-0"), labels)).await;
    cluster.set_status(&pod, status("Running", &[("worker", running())])).await;
    get(&user, anywhere, "").await.assert_fails("get and create pods/portforward");
    // With no kubelet it stays ready while it is being deleted.
    cluster.request("DELETE", "/api/v1/namespaces/podherd/pods/podherd-0", &Value::Null).await;
    assert!(cluster.current(&pod).await.is_some());
    get(&user, anywhere, "").await.assert_fails(&chosen("podherd"));
}
