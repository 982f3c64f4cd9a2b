//! Finding a cluster as kubectl does.

use std::path::{Path, PathBuf};

use hyper_timeout::TimeoutConnector;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use jiff::Timestamp;
use kube::{
    client::ConfigExt,
    config::{Config, KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use tokio::net::TcpStream;
use tower::{BoxError, ServiceBuilder, ServiceExt};

use super::{
    error::root_cause,
    renewal::{Clients, Login, renewing_clients},
    socket::Socket,
};

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConnectError(String);

/// A client for `context` of `kubeconfig`. With neither named, a pod's service account will do.
pub async fn connect(
    kubeconfig: Option<&Path>,
    context: Option<&str>,
) -> Result<(kube::Client, http::Uri), ConnectError> {
    connect_both(kubeconfig, context).await.map(|(clients, server)| (clients.for_requests, server))
}

/// As `connect`, with a second client for the informers.
pub async fn connect_both(
    kubeconfig: Option<&Path>,
    context: Option<&str>,
) -> Result<(Clients, http::Uri), ConnectError> {
    let named =
        kubeconfig.is_some() || context.is_some() || std::env::var_os("KUBECONFIG").is_some_and(|it| !it.is_empty());
    match read(kubeconfig) {
        Ok(file) => {
            let context = context.map(String::from).or_else(|| file.current_context.clone());
            let options = KubeConfigOptions { context, ..Default::default() };
            let config = Config::from_custom_kubeconfig(file, &options).await.map_err(unusable)?;
            let (server, first) = (config.cluster_url.clone(), log_in(config.clone()).await?);
            let origin = Origin { path: kubeconfig.map(Path::to_owned), options, config };
            Ok((renewing_clients(first, move || origin.clone().log_in_again()), server))
        }
        // kube reads a service account's token and CA again by itself.
        Err(error @ (KubeconfigError::ReadConfig(..) | KubeconfigError::FindPath)) if !named => {
            let config = Config::incluster().map_err(|_| {
                ConnectError(format!(
                    "no kubeconfig and not in a cluster: {error}; set KUBECONFIG or pass --kubeconfig"
                ))
            })?;
            Ok((log_in(config.clone()).await?.clients, config.cluster_url))
        }
        Err(error) => Err(unusable(error)),
    }
}

/// Where podherd found its cluster at the start.
#[derive(Clone)]
struct Origin {
    path: Option<PathBuf>,
    /// Names the context, so that a later `kubectl config use-context` changes nothing.
    options: KubeConfigOptions,
    config: Config,
}

impl Origin {
    /// Takes only the user from the kubeconfig as it is now. With another server or CA, podherd would mix two
    /// clusters' pods.
    async fn log_in_again(self) -> Result<Login, ConnectError> {
        let Self { path, mut config, options } = self;
        let file = blocking(move || read(path.as_deref()).map_err(unusable)).await?;
        let current = Config::from_custom_kubeconfig(file, &options).await.map_err(unusable)?;
        if current.cluster_url != config.cluster_url {
            let (old, new) = (config.cluster_url, current.cluster_url);
            return Err(ConnectError(format!("the kubeconfig's context is now for {new}, and podherd watches {old}")));
        }
        config.auth_info = current.auth_info;
        log_in(config).await
    }
}

pub(super) fn read(path: Option<&Path>) -> Result<Kubeconfig, KubeconfigError> {
    path.map_or_else(Kubeconfig::read, Kubeconfig::read_from)
}

/// Reads the user's files, or runs its plug-in.
async fn log_in(mut config: Config) -> Result<Login, ConnectError> {
    // Hidden retries would hide a disruption budget's refusal for minutes.
    config.default_retry = false;
    blocking(move || {
        let server = config.cluster_url.clone();
        // The expiry is read first: if the certificate is replaced in between, the next renewal is only early.
        let login = certificate_expiry(&config).and_then(|expires| Ok(Login { clients: clients(config)?, expires }));
        login.map_err(|error| ConnectError(format!("cannot use the credentials for {server}: {}", root_cause(&error))))
    })
    .await
}

/// Keeps a slow plug-in off the threads that serve.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ConnectError> + Send + 'static,
) -> Result<T, ConnectError> {
    let finished = tokio::task::spawn_blocking(work).await;
    finished.map_err(|_| ConnectError("reading the credentials was cut short".into()))?
}

/// When the user's client certificate expires, if it has one. Only kube's TLS configuration shows a plug-in's.
fn certificate_expiry(config: &Config) -> kube::Result<Option<Timestamp>> {
    let user = &config.auth_info;
    if user.exec.is_none() && user.client_certificate.is_none() && user.client_certificate_data.is_none() {
        return Ok(None);
    }
    let tls = config.rustls_client_config()?;
    let schemes = tls.crypto_provider().signature_verification_algorithms.supported_schemes();
    Ok(tls.client_auth_cert_resolver.resolve(&[], &schemes).and_then(|identity| {
        let (_, certificate) = x509_parser::parse_x509_certificate(identity.cert.first()?).ok()?;
        Timestamp::from_second(certificate.validity().not_after.timestamp()).ok()
    }))
}

/// kube's own client, but over `Socket`s. kube has no way to put those under its proxy support, nor to build a
/// second client there without running a plug-in again.
pub(super) fn clients(config: Config) -> kube::Result<Clients> {
    if config.proxy_url.is_some() {
        let client = kube::Client::try_from(config)?;
        return Ok(Clients { for_requests: client.clone(), for_informers: client });
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    let sockets = tcp.map_response(|stream: TokioIo<TcpStream>| TokioIo::new(Socket::new(stream.into_inner())));
    let mut tls = TimeoutConnector::new(config.rustls_https_connector_with_connector(sockets)?);
    tls.set_connect_timeout(config.connect_timeout);
    tls.set_write_timeout(config.write_timeout);
    let layers = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from);
    let client = || {
        let pool = legacy::Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(tls.clone());
        kube::Client::new(layers.service(pool), &config.default_namespace)
    };
    Ok(Clients { for_requests: client(), for_informers: client() })
}

pub(super) fn unusable(error: KubeconfigError) -> ConnectError {
    // A parse error goes on to quote the file, credentials and all.
    let text = error.to_string();
    ConnectError(format!("cannot use the kubeconfig: {}", text.lines().next().unwrap_or_default()))
}
