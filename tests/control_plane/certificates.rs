//! podherd outlives its client certificates.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use podherd::api::{TaskState, watch_task_states_response::Event};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::{RootCertStore, ServerConfig, pki_types::PrivateKeyDer, server::WebPkiClientVerifier};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};
use tokio::{net::TcpListener, time::sleep};

use crate::{
    kubeconfig::http_proxy_to,
    support::*,
    watch::{finish, start_task},
};

/// Every second brings a new request, and so a check of the certificate.
const CONFIG: &str = "watch: {heartbeat_interval: 200ms, upstream_timeout: 1s}";
const SHORT: Duration = Duration::from_secs(30);
const LONG: Duration = Duration::from_secs(3600);

struct Authority(CertifiedIssuer<'static, KeyPair>);

struct Identity {
    certificate: String,
    key: String,
}

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, unique("ca"));
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    fn issue(&self, life: Duration) -> Identity {
        let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
        params.distinguished_name.push(DnType::OrganizationName, "system:masters");
        params.not_after = (SystemTime::now() + life).into();
        Identity { certificate: params.signed_by(&key, &self.0).unwrap().pem(), key: key.serialize_pem() }
    }
}

/// How a kubeconfig's user gets its certificate.
#[derive(Clone, Copy, Debug)]
enum Source {
    Files,
    Inline,
    Plugin,
}

/// A kubeconfig, and the files that it names.
struct Credentials {
    source: Source,
    directory: TempDir,
    config: Value,
}

impl Credentials {
    fn new(source: Source, kubeconfig: &NamedTempFile) -> Self {
        let config = serde_json::from_slice(&fs::read(kubeconfig).unwrap()).unwrap();
        Self { source, directory: TempDir::new().unwrap(), config }
    }

    fn kubeconfig(&self) -> PathBuf {
        self.directory.path().join("kubeconfig")
    }

    fn file(&self, name: &str, text: &str) -> PathBuf {
        let path = self.directory.path().join(name);
        fs::write(&path, text).unwrap();
        path
    }

    fn install(&mut self, Identity { certificate, key }: &Identity) {
        self.config["users"][0]["user"] = match self.source {
            Source::Files => {
                json!({"client-certificate": self.file("crt", certificate), "client-key": self.file("key", key)})
            }
            Source::Inline => json!({"client-certificate-data": base64(certificate), "client-key-data": base64(key)}),
            Source::Plugin => {
                let status = json!({"clientCertificateData": certificate, "clientKeyData": key, "expirationTimestamp": expiry(certificate)});
                let answer = json!({"apiVersion": EXEC_VERSION, "kind": "ExecCredential", "status": status});
                plugin(r#"cat "$0""#, &self.file("answer", &answer.to_string()))
            }
        };
        self.save();
    }

    fn save(&self) {
        self.file("kubeconfig", &self.config.to_string());
    }

    async fn serve(&self, namespace: &str) -> Podherd {
        Podherd::spawn(&self.kubeconfig(), CONFIG, &["-n", namespace]).await
    }
}

const EXEC_VERSION: &str = "client.authentication.k8s.io/v1";

fn plugin(script: &str, file: &Path) -> Value {
    json!({"exec": {"apiVersion": EXEC_VERSION, "command": "sh", "args": ["-c", script, file], "interactiveMode": "Never"}})
}

fn base64(text: &str) -> Value {
    json!(k8s_openapi::ByteString(text.into()))
}

fn expiry(certificate: &str) -> jiff::Timestamp {
    let (_, pem) = x509_parser::pem::parse_x509_pem(certificate.as_bytes()).unwrap();
    jiff::Timestamp::from_second(pem.parse_x509().unwrap().validity().not_after.timestamp()).unwrap()
}

async fn assert_sees_an_ending(cluster: &Cluster, namespace: &str, watcher: &mut Watcher) {
    let name = unique("job");
    finish(cluster, &start_task(cluster, namespace, &name).await, 0).await;
    assert_eq!(watcher.verdict(&name).await.state(), TaskState::Succeeded);
}

/// The cases share one control plane, as starting it takes longest.
#[tokio::test]
async fn client_certificates_are_renewed() {
    let (authority, file) = (&Authority::new(), NamedTempFile::new().unwrap());
    fs::write(&file, authority.0.pem()).unwrap();
    let flags = format!("--client-ca-file={}", file.path().display());
    let cluster = &Cluster::own(&[("PODHERD_CONTROLLERS", "namespace"), ("PODHERD_APISERVER_FLAGS", &flags)]).await;
    let direct = &cluster.edited_kubeconfig(|_, _| {});
    let proxy = http_proxy_to(cluster.address()).await;
    let proxied = &cluster.edited_kubeconfig(|cluster, _| cluster["proxy-url"] = format!("http://{proxy}").into());

    tokio::join!(
        one_that_is_replaced_in_time_is_never_refused(cluster, authority, Credentials::new(Source::Files, direct)),
        one_that_is_replaced_in_time_is_never_refused(cluster, authority, Credentials::new(Source::Inline, direct)),
        one_that_is_replaced_in_time_is_never_refused(cluster, authority, Credentials::new(Source::Plugin, direct)),
        one_that_is_replaced_in_time_is_never_refused(cluster, authority, Credentials::new(Source::Plugin, proxied)),
        one_that_has_expired_is_admitted_until_it_is_replaced(
            cluster,
            authority,
            Credentials::new(Source::Files, proxied)
        ),
        a_refusal_renews_within_the_first_context(cluster, authority, Credentials::new(Source::Inline, direct)),
        a_plugin_that_fails_once_leaves_nobody_anonymous(authority, Credentials::new(Source::Plugin, direct)),
    );
}

async fn one_that_is_replaced_in_time_is_never_refused(cluster: &Cluster, authority: &Authority, mut it: Credentials) {
    let namespace = cluster.new_namespace().await;
    it.install(&authority.issue(SHORT));
    let server = it.serve(&namespace).await;
    it.install(&authority.issue(LONG));
    let mut watcher = Watcher::synced(&server, in_namespace(&namespace)).await;
    // The first certificate runs out.
    sleep(SHORT + Duration::from_secs(3)).await;

    assert_sees_an_ending(cluster, &namespace, &mut watcher).await;
    let log = server.stop_and_read_log().await;
    assert!(log.contains("renewed the client certificate"), "{:?}", it.source);
    assert!(!log.contains("does not accept"), "{:?}", it.source);
}

async fn one_that_has_expired_is_admitted_until_it_is_replaced(
    cluster: &Cluster,
    authority: &Authority,
    mut it: Credentials,
) {
    let namespace = cluster.new_namespace().await;
    it.install(&authority.issue(SHORT));
    let mut server = it.serve(&namespace).await;
    let mut watcher = Watcher::synced(&server, in_namespace(&namespace)).await;
    watcher.until("a stale heartbeat", |event| matches!(event, Event::Heartbeat(it) if !it.live).then_some(())).await;
    server.logged(|line| line.to_string().contains("does not accept podherd's credentials")).await;

    it.install(&authority.issue(LONG));
    assert_sees_an_ending(cluster, &namespace, &mut watcher).await;
}

async fn a_refusal_renews_within_the_first_context(cluster: &Cluster, authority: &Authority, mut it: Credentials) {
    let namespace = cluster.new_namespace().await;
    it.install(&Authority::new().issue(LONG));
    let mut server = it.serve(&namespace).await;

    // The context now leads elsewhere, so its credentials are not for podherd's cluster.
    let elsewhere = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let own = it.config["clusters"][0].clone();
    it.config["clusters"][0]["cluster"]["server"] = format!("https://{}", elsewhere.local_addr().unwrap()).into();
    it.install(&authority.issue(LONG));
    server.logged(|line| line.to_string().contains("context is now for")).await;
    assert_eq!(server.http("/ready").await.0, 503);

    // The context is as it was, but another is the current one.
    let other = json!({"name": "other", "cluster": it.config["clusters"][0]["cluster"]});
    it.config["clusters"] = json!([own, other]);
    let context = json!({"name": "other", "context": {"cluster": "other", "user": "admin"}});
    it.config["contexts"].as_array_mut().unwrap().push(context);
    it.config["current-context"] = "other".into();
    it.save();
    assert_sees_an_ending(cluster, &namespace, &mut Watcher::synced(&server, in_namespace(&namespace)).await).await;
    assert!(futures::poll!(std::pin::pin!(elsewhere.accept())).is_pending(), "podherd called the other cluster");
}

async fn a_plugin_that_fails_once_leaves_nobody_anonymous(authority: &Authority, mut it: Credentials) {
    it.install(&authority.issue(LONG));
    // The fourth run is the one whose certificate kube uses.
    let script = r#"echo >>"$0.runs"; [ $(wc -l <"$0.runs") != 4 ] && cat "$0""#;
    it.config["users"][0]["user"] = plugin(script, &it.directory.path().join("answer"));
    it.save();
    let server = it.serve("default").await.ready().await;
    server.until_logged("system:anonymous").await;
}

#[tokio::test]
async fn a_certificate_that_is_refused_in_the_handshake_is_read_again() {
    let (authority, mut roots) = (Authority::new(), RootCertStore::empty());
    roots.add(authority.0.der().clone()).unwrap();
    let own = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    #[expect(deprecated, reason = "ring is the only provider that podherd builds with")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build().unwrap();
    let tls = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(verifier)
        .with_single_cert(vec![own.cert.der().clone()], PrivateKeyDer::Pkcs8(own.signing_key.serialize_der().into()));
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(tls.unwrap()));
    let front = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let kubeconfig = Cluster::shared().await.edited_kubeconfig(|cluster, _| {
        let server = format!("https://{}", front.local_addr().unwrap());
        *cluster = json!({"server": server, "certificate-authority-data": base64(&own.cert.pem())});
    });
    let mut it = Credentials::new(Source::Files, &kubeconfig);
    it.install(&Authority::new().issue(LONG));
    let _server = it.serve("default").await;
    it.install(&authority.issue(LONG));

    // They stay open, so that no reset overtakes the alert.
    let mut refused = Vec::new();
    within("a handshake with the new certificate", async {
        while let Err((_, stream)) = acceptor.accept(front.accept().await.unwrap().0).into_fallible().await {
            refused.push(stream);
        }
    })
    .await;
    assert!(!refused.is_empty());
}

#[tokio::test]
async fn a_failing_plugins_output_reaches_no_log() {
    for script in ["echo token: s3cret; echo no network >&2; exit 1", r#"echo '{"status": "s3cret"'"#] {
        let kubeconfig = Cluster::shared().await.edited_kubeconfig(|_, user| *user = plugin(script, Path::new("sh")));
        let mut server = Podherd::launch(kubeconfig.path(), "", &[]);
        assert_eq!(server.exit_status().await.code(), Some(1));
        let log = server.log();
        assert!(log.contains("the plug-in") && !log.contains("s3cret"), "{log}");
    }
}
