//! A person's kubeconfig context, as the command line uses it: to ask the API server, and to say who they are.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, header::AUTHORIZATION};
use http_body_util::Empty;
use kube::{
    client::{Body, ConfigExt, middleware::AuthLayer},
    config::{AuthInfo, Config, NamedExtension},
};
use rustls::sign::CertifiedKey;
use tokio::sync::Mutex;
use tower::{BoxError, Layer, ServiceExt, service_fn};

use super::{
    api::REQUEST_TIMEOUT,
    connect::{clients, read, unusable},
    error::root_cause,
};
use crate::{input, model::shorten};

/// A context's or a cluster's extension, whose `service` names the podherd to use.
const EXTENSION: &str = "podherd.dev";

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ContextError {
    /// The HTTP status, where the API server answered.
    pub code: Option<u16>,
    pub message: String,
}

impl ContextError {
    pub(super) fn new(message: impl ToString) -> Self {
        Self { code: None, message: message.to_string() }
    }
}

/// It stays with the context and the API server that it began with, whatever becomes of the kubeconfig.
pub struct KubeContext {
    pub name: String,
    /// Unlike kubectl's, it is not `default` where the context has none.
    pub namespace: Option<String>,
    /// The podherd that the kubeconfig names.
    pub service: Option<String>,
    path: Option<PathBuf>,
    config: Config,
    login: Mutex<Option<Arc<Login>>>,
}

/// One set of the user's credentials.
pub struct Login {
    /// It has the client certificate, but adds no `authorization` header.
    client: kube::Client,
    authorization: Option<AuthLayer>,
    /// Only where there is no token.
    pub certificate: Option<Arc<CertifiedKey>>,
    /// Whom the user acts as, if not themselves.
    pub impersonates: Option<String>,
}

impl KubeContext {
    /// Reads `name`, or the current context. Runs no plug-in yet.
    pub fn read(path: Option<&Path>, name: Option<&str>) -> Result<Self, ContextError> {
        let mut file = read(path).map_err(|error| ContextError::new(unusable(error)))?;
        let name = name.map(String::from).or(file.current_context.take()).filter(|name| !name.is_empty());
        let name = name.ok_or_else(|| ContextError::new("the kubeconfig has no current context; pass --context"))?;
        let Some(context) = file.contexts.iter().find(|it| it.name == name).and_then(|it| it.context.clone()) else {
            let hint = "`kubectl config get-contexts` lists them";
            return Err(ContextError::new(format!("the kubeconfig has no context {name:?}; {hint}")));
        };
        let cluster = file.clusters.iter().find(|it| it.name == context.cluster).and_then(|it| it.cluster.as_ref());
        let extensions = context.extensions.iter().chain(cluster.and_then(|it| it.extensions.as_ref()));
        let service = service_in(extensions.flatten())?;

        file.current_context = Some(name.clone());
        let mut config = Config::try_from(file).map_err(|error| ContextError::new(unusable(error)))?;
        config.default_retry = false;
        let namespace = context.namespace.filter(|namespace| !namespace.is_empty());
        Ok(Self { name, namespace, service, path: path.map(Path::to_owned), config, login: Mutex::default() })
    }

    /// The present credentials. The first call reads the user's files, or runs its plug-in.
    pub async fn login(&self) -> Result<Arc<Login>, ContextError> {
        let mut current = self.login.lock().await;
        match &*current {
            Some(login) => Ok(login.clone()),
            None => Ok(current.insert(log_in(self.config.clone()).await?).clone()),
        }
    }

    /// New credentials in place of `refused`, from the kubeconfig as it is now.
    pub async fn renew(&self, refused: &Arc<Login>) -> Result<Arc<Login>, ContextError> {
        let mut current = self.login.lock().await;
        if let Some(newer) = current.as_ref().filter(|login| !Arc::ptr_eq(login, refused)) {
            return Ok(newer.clone());
        }
        let mut config = self.config.clone();
        // A pipe can't be read twice, and credentials for another API server must not be sent to this one.
        if self.path.as_ref().is_none_or(|path| path.is_file())
            && let Ok(now) = Self::read(self.path.as_deref(), Some(&self.name))
            && now.config.cluster_url == config.cluster_url
        {
            config.auth_info = now.config.auth_info;
        }
        Ok(current.insert(log_in(config).await?).clone())
    }

    /// Makes a request as the user, and once more with new credentials if theirs are refused.
    pub(super) async fn ask<T, F>(&self, request: impl Fn(kube::Client) -> F) -> Result<T, ContextError>
    where
        F: Future<Output = kube::Result<T>>,
    {
        let login = self.login().await?;
        match self.answer(request(login.api_client().await?)).await {
            Err(error) if error.code == Some(401) => {
                self.answer(request(self.renew(&login).await?.api_client().await?)).await
            }
            other => other,
        }
    }

    async fn answer<T>(&self, request: impl Future<Output = kube::Result<T>>) -> Result<T, ContextError> {
        let unreachable = |cause: &str| {
            ContextError::new(format!("cannot reach the API server at {}: {cause}", self.config.cluster_url))
        };
        match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(kube::Error::Api(status))) => {
                let message = match status.code {
                    401 => format!("the API server does not accept the credentials of the context {}", self.name),
                    _ => shorten(status.message.trim(), 400).into(),
                };
                Err(ContextError { code: Some(status.code), message })
            }
            Ok(Err(error)) => Err(unreachable(&root_cause(&error))),
            Err(_) => Err(unreachable("it did not answer in time")),
        }
    }
}

impl Login {
    /// The `authorization` header. kube renews a plug-in's or an OIDC token here, shortly before it expires.
    pub async fn authorization(&self) -> Result<Option<HeaderValue>, ContextError> {
        let Some(layer) = &self.authorization else { return Ok(None) };
        // kube gives its token only to a request, so this one goes nowhere.
        let read_header = service_fn(|mut request: Request<Empty<Bytes>>| {
            std::future::ready(Ok::<_, BoxError>(Response::new(request.headers_mut().remove(AUTHORIZATION))))
        });
        let answer: futures::future::BoxFuture<'static, _> =
            Box::pin(layer.layer(read_header).oneshot(Request::new(Empty::new())));
        match answer.await {
            Ok(response) => Ok(response.into_body()),
            Err(error) => Err(ContextError::new(format!("cannot get the kubeconfig's token: {}", root_cause(&*error)))),
        }
    }

    async fn api_client(&self) -> Result<kube::Client, ContextError> {
        let (client, header) = (self.client.clone(), self.authorization().await?);
        let send = move |mut request: Request<Body>| {
            request.headers_mut().extend(header.clone().map(|header| (AUTHORIZATION, header)));
            let client = client.clone();
            async move { client.send(request).await }
        };
        Ok(kube::Client::new(service_fn(send), self.client.default_namespace()))
    }

    /// Runs a token's plug-in once, where kube's own client would run it three times. It may be slow, or prompt.
    fn new(mut config: Config) -> Result<Self, ContextError> {
        let plugin = config.auth_info.exec.as_ref().and_then(|exec| exec.command.clone());
        let failed = |error: kube::Error| {
            let cause = match (&error, &plugin) {
                (kube::Error::Auth(kube::client::AuthError::AuthExecStart(cause)), Some(plugin)) => {
                    format!("cannot run the plug-in {plugin}: {cause}")
                }
                _ => root_cause(&error),
            };
            ContextError::new(format!("cannot use the kubeconfig's credentials: {cause}"))
        };
        let impersonates = impersonated(&config.auth_info);
        read_token(&mut config.auth_info)?;
        let authorization = config.auth_layer().map_err(failed)?;
        let mut certificate = None;
        if authorization.is_some() {
            let user = &mut config.auth_info;
            (user.token, user.password, user.exec, user.auth_provider) = (None, None, None, None);
        } else {
            let tls = config.rustls_client_config().map_err(failed)?;
            let schemes = tls.crypto_provider().signature_verification_algorithms.supported_schemes();
            certificate = tls.client_auth_cert_resolver.resolve(&[], &schemes);
        }
        Ok(Self { client: clients(config).map_err(failed)?.for_requests, authorization, certificate, impersonates })
    }
}

async fn log_in(config: Config) -> Result<Arc<Login>, ContextError> {
    let finished = tokio::task::spawn_blocking(move || Login::new(config).map(Arc::new)).await;
    finished.map_err(|_| ContextError::new("cannot use the kubeconfig's credentials"))?
}

/// Reads a token file as kubectl does. kube would keep its last newline, and panics at a token that fits no header.
fn read_token(user: &mut AuthInfo) -> Result<(), ContextError> {
    let token = match user.token_file.take() {
        Some(path) => input::read_text(Path::new(&path), 1)
            .map_err(|error| ContextError::new(format!("the kubeconfig's tokenFile {path}: {error:#}")))?,
        None => serde_json::to_value(&*user).unwrap_or_default()["token"].as_str().unwrap_or_default().into(),
    };
    let token = token.trim();
    if HeaderValue::from_str(token).is_err() {
        return Err(ContextError::new("the kubeconfig's token has characters that no token has"));
    }
    user.token = (!token.is_empty()).then(|| token.into());
    Ok(())
}

fn impersonated(user: &AuthInfo) -> Option<String> {
    let names = user.impersonate.iter().chain(user.impersonate_groups.iter().flatten()).chain(&user.impersonate_uid);
    let extras = user.impersonate_user_extra.iter().flat_map(|extra| extra.keys());
    names.chain(extras).find(|name| !name.is_empty()).cloned()
}

/// A malformed extension is an error, since ignoring it would lead to another podherd.
fn service_in<'a>(mut extensions: impl Iterator<Item = &'a NamedExtension>) -> Result<Option<String>, ContextError> {
    let Some(found) = extensions.find(|it| it.name == EXTENSION) else { return Ok(None) };
    let service = found.extension["service"].as_str().ok_or_else(|| {
        ContextError::new(format!("the kubeconfig's extension {EXTENSION} needs `service: NAMESPACE[/NAME]`"))
    })?;
    Ok(Some(service.into()))
}
