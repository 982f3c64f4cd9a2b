//! Finding a cluster as kubectl does.

use std::path::Path;

use kube::config::{Config, KubeConfigOptions, Kubeconfig, KubeconfigError};

use super::error::root_cause;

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
    let client = config
        .try_into()
        .map_err(|error| ConnectError(format!("cannot use the credentials for {server}: {}", root_cause(&error))))?;
    Ok((client, server))
}

fn unusable(error: KubeconfigError) -> ConnectError {
    // A parse error goes on to quote the file, credentials and all.
    let text = error.to_string();
    ConnectError(format!("cannot use the kubeconfig: {}", text.lines().next().unwrap_or_default()))
}
