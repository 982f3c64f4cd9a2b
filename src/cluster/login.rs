//! One set of a kubeconfig user's credentials, and the clients that present them.

use std::{path::Path, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, header::AUTHORIZATION};
use http_body_util::Empty;
use jiff::Timestamp;
use kube::{
    client::{AuthError, Body, ConfigExt, middleware::AuthLayer},
    config::{AuthInfo, Config},
};
use rustls::sign::CertifiedKey;
use tower::{BoxError, Layer, ServiceExt, service_fn};

use super::api_server::root_cause;
use crate::input;

/// As often as client-go reads a token file again.
const TOKEN_FILE_PERIOD: Duration = Duration::from_secs(60);

/// A kubeconfig or its credentials can't be used, or a request with them has failed.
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

    pub fn is_unauthorized(&self) -> bool {
        self.code == Some(401)
    }

    pub fn is_forbidden(&self) -> bool {
        self.code == Some(403)
    }

    pub fn is_not_found(&self) -> bool {
        self.code == Some(404)
    }
}

/// Two clients with the same credentials, so that the informers' thread can have connections of its own.
#[derive(Clone)]
pub struct Clients {
    pub for_requests: kube::Client,
    pub for_informers: kube::Client,
}

/// kube renews a plug-in's token, but builds a client certificate into its connector. So to renew a login is to
/// replace it, clients and all. Requests that are under way, such as watches, finish on the old one.
pub struct Login {
    /// As the kubeconfig had it.
    pub(super) user: AuthInfo,
    /// They have the client certificate. `send` adds the `authorization` header.
    pub(super) clients: Clients,
    authorization: Option<AuthLayer>,
    certificate: Option<Arc<CertifiedKey>>,
}

impl Login {
    /// Reads the user's files, or runs its plug-in. That may be slow, or prompt, so it gets a thread of its own.
    pub(super) async fn new(config: Config) -> Result<Arc<Self>, ContextError> {
        let finished = tokio::task::spawn_blocking(move || Self::new_blocking(config).map(Arc::new)).await;
        finished.map_err(|_| ContextError::new("reading the kubeconfig's credentials was cut short"))?
    }

    fn new_blocking(mut config: Config) -> Result<Self, ContextError> {
        let user = config.auth_info.clone();
        let plugin = user.exec.as_ref().and_then(|exec| exec.command.clone());
        let failed = |error: kube::Error| {
            let cause = match (&error, &plugin) {
                (kube::Error::Auth(AuthError::AuthExecStart(cause)), Some(plugin)) => {
                    format!("cannot run the plug-in {plugin}: {cause}")
                }
                _ => root_cause(&error),
            };
            ContextError::new(format!("cannot use the kubeconfig's credentials: {cause}"))
        };
        read_token(&mut config.auth_info)?;
        let authorization = config.auth_layer().map_err(failed)?;
        if authorization.is_some() {
            // kube would run a token's plug-in again for each part of the client.
            config.auth_info =
                AuthInfo { token: None, password: None, exec: None, auth_provider: None, ..config.auth_info };
        }
        // Only kube's TLS configuration shows a plug-in's certificate.
        let tls = config.rustls_client_config().map_err(failed)?;
        let schemes = tls.crypto_provider().signature_verification_algorithms.supported_schemes();
        let certificate = tls.client_auth_cert_resolver.resolve(&[], &schemes);
        Ok(Self { user, clients: clients(config).map_err(failed)?, authorization, certificate })
    }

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

    /// Sends `request` through one of its own `clients`.
    pub(super) async fn send(
        &self,
        client: &kube::Client,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, BoxError> {
        if let Some(header) = self.authorization().await? {
            request.headers_mut().insert(AUTHORIZATION, header);
        }
        Ok(client.send(request).await?)
    }

    /// The client certificate of a user who has no token.
    pub fn certificate(&self) -> Option<&Arc<CertifiedKey>> {
        self.certificate.as_ref().filter(|_| self.authorization.is_none())
    }

    /// Whom the user acts as, if not themselves.
    pub fn impersonates(&self) -> Option<&String> {
        let user = &self.user;
        let groups = user.impersonate_groups.iter().flatten();
        let extras = user.impersonate_user_extra.iter().flat_map(|extra| extra.keys());
        user.impersonate.iter().chain(groups).chain(&user.impersonate_uid).chain(extras).find(|name| !name.is_empty())
    }

    pub(super) fn has_certificate_plugin(&self) -> bool {
        self.user.exec.is_some() && self.authorization.is_none()
    }

    pub(super) fn certificate_expiry(&self) -> Option<Timestamp> {
        let (_, certificate) = x509_parser::parse_x509_certificate(self.certificate.as_ref()?.cert.first()?).ok()?;
        Timestamp::from_second(certificate.validity().not_after.timestamp()).ok()
    }

    /// How long from now it is due for renewal. For a certificate that is half of its remaining life, so that a file
    /// which has not been rewritten yet is read ever more often.
    pub(super) fn renew_after(&self) -> Duration {
        let life = match self.certificate_expiry() {
            Some(expiry) => expiry.duration_since(Timestamp::now()).try_into().unwrap_or_default(),
            None => Duration::MAX,
        };
        if self.user.token_file.is_some() { TOKEN_FILE_PERIOD.min(life / 2) } else { life / 2 }
    }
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

pub(super) fn clients(mut config: Config) -> kube::Result<Clients> {
    // Hidden retries would hide a disruption budget's refusal for minutes.
    config.default_retry = false;
    let for_requests = kube::Client::try_from(config.clone())?;
    // kube runs a certificate's plug-in three times for each client, so with one of those the two are the same.
    let has_plugin = config.auth_info.exec.is_some();
    let for_informers = if has_plugin { for_requests.clone() } else { kube::Client::try_from(config)? };
    Ok(Clients { for_requests, for_informers })
}
