//! Finding a cluster as kubectl does.

use std::path::Path;

use hyper_timeout::TimeoutConnector;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use kube::{
    client::ConfigExt,
    config::{Config, KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use tokio::net::TcpStream;
use tower::{BoxError, ServiceBuilder, ServiceExt};

use super::{error::root_cause, socket::Socket};

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConnectError(String);

/// A client for `context` of `kubeconfig`. With neither named, a pod's service account will do.
pub async fn connect(
    kubeconfig: Option<&Path>,
    context: Option<&str>,
) -> Result<(kube::Client, http::Uri), ConnectError> {
    let named =
        kubeconfig.is_some() || context.is_some() || std::env::var_os("KUBECONFIG").is_some_and(|it| !it.is_empty());
    let mut config = match kubeconfig.map_or_else(Kubeconfig::read, Kubeconfig::read_from) {
        Ok(file) => {
            let options = KubeConfigOptions { context: context.map(Into::into), ..Default::default() };
            Config::from_custom_kubeconfig(file, &options).await.map_err(unusable)?
        }
        Err(error @ (KubeconfigError::ReadConfig(..) | KubeconfigError::FindPath)) if !named => Config::incluster()
            .map_err(|_| {
                ConnectError(format!(
                    "no kubeconfig and not in a cluster: {error}; set KUBECONFIG or pass --kubeconfig"
                ))
            })?,
        Err(error) => return Err(unusable(error)),
    };
    // Hidden retries would hide a disruption budget's refusal for minutes.
    config.default_retry = false;
    let server = config.cluster_url.clone();
    let client = client(config)
        .map_err(|error| ConnectError(format!("cannot use the credentials for {server}: {}", root_cause(&error))))?;
    Ok((client, server))
}

/// kube's own client, but over `Socket`s. kube has no way to put those under its proxy support.
fn client(config: Config) -> kube::Result<kube::Client> {
    if config.proxy_url.is_some() {
        return config.try_into();
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    let sockets = tcp.map_response(|stream: TokioIo<TcpStream>| TokioIo::new(Socket::new(stream.into_inner())));
    let mut tls = TimeoutConnector::new(config.rustls_https_connector_with_connector(sockets)?);
    tls.set_connect_timeout(config.connect_timeout);
    tls.set_write_timeout(config.write_timeout);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(legacy::Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(tls));
    Ok(kube::Client::new(service, config.default_namespace))
}

fn unusable(error: KubeconfigError) -> ConnectError {
    // A parse error goes on to quote the file, credentials and all.
    let text = error.to_string();
    ConnectError(format!("cannot use the kubeconfig: {}", text.lines().next().unwrap_or_default()))
}
