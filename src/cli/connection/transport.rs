//! Carries calls to the server: adds the credentials, renews them, and connects again after a break.

use std::sync::Arc;

use anyhow::anyhow;
use bytes::Bytes;
use http::{Request, Response, StatusCode, header::AUTHORIZATION};
use http_body_util::{BodyExt, Full};
use tokio::sync::Mutex;
use tonic::{Code, Status, body::Body, transport::Channel};
use tower::{ServiceExt, service_fn, util::BoxCloneSyncService};

use super::{
    client_tls::{Authority, ClientTls, TlsOptions},
    credentials::{Proof, Security, UserCredentials},
    dial::{Closed, Peer, ServerAddress, WRONG_PORT},
    install::Install,
};
use crate::cluster::ContextError;

pub type Transport = BoxCloneSyncService<Request<Body>, Response<Body>, Status>;

/// What stays the same for as long as a command runs.
pub struct Session {
    pub server: Server,
    pub tls: TlsOptions,
    pub credentials: UserCredentials,
}

pub enum Server {
    At(ServerAddress),
    Installed(Install),
}

/// One open connection.
#[derive(Clone)]
struct Link {
    channel: Channel,
    security: Security,
    description: String,
}

struct Carrier {
    session: Arc<Session>,
    link: Mutex<Link>,
}

/// Connects, and also describes the connection.
pub async fn connect(session: Arc<Session>) -> anyhow::Result<(Transport, String)> {
    let link = session.link().await?;
    let description = link.description.clone();
    let carrier = Arc::new(Carrier { session, link: link.into() });
    Ok((BoxCloneSyncService::new(service_fn(move |request| carrier.clone().call(request))), description))
}

impl Session {
    async fn link(&self) -> anyhow::Result<Link> {
        match &self.server {
            Server::At(address) => {
                let authority = || self.tls.authority.clone().unwrap_or_else(Authority::of_system);
                self.link_to(Peer::Address(address.clone()), address.host(), address.uses_tls().then(authority)).await
            }
            Server::Installed(install) => self.link_to_any_replica(install).await,
        }
    }

    /// A replica that has just died still counts as ready for a while, so each is tried.
    async fn link_to_any_replica(&self, install: &Install) -> anyhow::Result<Link> {
        let endpoints = install.endpoints().await?;
        let mut first_error = None;
        for replica in endpoints.replicas {
            let authority = match self.tls.authority.clone() {
                None if endpoints.uses_tls || self.tls.is_asked_for() => Some(install.authority(&replica).await?),
                given => given,
            };
            match self.link_to(Peer::Replica(replica), &install.host(), authority).await {
                Ok(link) => return Ok(link),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or_else(|| anyhow!("the Service {} has no ready pod", install.name)))
    }

    /// Uses TLS where there is an `authority`.
    async fn link_to(&self, peer: Peer, host: &str, authority: Option<Authority>) -> anyhow::Result<Link> {
        let certificate = self.credentials.certificate().await?;
        let tls = authority.map(|authority| self.tls.for_server(host, authority, certificate)).transpose()?;
        let channel = peer.dial(tls.as_ref()).await?;
        let security = Security {
            has_tls: tls.is_some(),
            is_loopback: matches!(&peer, Peer::Address(address) if address.is_loopback()),
            has_presented_certificate: tls.as_ref().is_some_and(ClientTls::has_presented_certificate),
        };
        let description = format!("{peer}, with {}", tls.as_ref().map_or("no TLS".into(), ClientTls::describe));
        Ok(Link { channel, security, description })
    }
}

impl Carrier {
    /// A call is sent again only where podherd can't have acted on it.
    async fn call(self: Arc<Self>, request: Request<Body>) -> Result<Response<Body>, Status> {
        // No call streams its request.
        let (head, body) = request.into_parts();
        let request = Request::from_parts(head, body.collect().await?.to_bytes());
        let link = self.link.lock().await.clone();
        match self.call_on(&link, &request).await {
            Err(status) if was_not_sent(&status) => {
                let link = self.session.link().await.map_err(cannot_reconnect)?;
                *self.link.lock().await = link.clone();
                self.call_on(&link, &request).await
            }
            other => other,
        }
    }

    async fn call_on(&self, link: &Link, request: &Request<Bytes>) -> Result<Response<Body>, Status> {
        let credentials = &self.session.credentials;
        let unusable = |error: anyhow::Error| Status::unauthenticated(format!("{error:#}"));
        let mut proof = credentials.proof(link.security).await.map_err(unusable)?;
        let mut response = send(link, request, &proof).await?;
        if is_unauthenticated(&response)
            && let Some(renewed) = credentials.renewed(&proof, link.security).await.map_err(unusable)?
        {
            response = send(link, request, &renewed).await?;
            proof = renewed;
        }
        match proof.advice {
            Some(advice) if is_unauthenticated(&response) => Err(Status::unauthenticated(advice)),
            _ => Ok(response),
        }
    }
}

async fn send(link: &Link, request: &Request<Bytes>, proof: &Proof) -> Result<Response<Body>, Status> {
    let mut request = request.clone().map(|body| Body::new(Full::new(body)));
    request.headers_mut().extend(proof.header.clone().map(|header| (AUTHORIZATION, header)));
    let response = link.channel.clone().oneshot(request).await.map_err(|error| Status::from_error(error.into()))?;
    // As from the admin port, which also speaks HTTP/2.
    if response.status() == StatusCode::NOT_FOUND && !response.headers().contains_key("grpc-status") {
        return Err(Status::unimplemented(format!("the server gave HTTP 404; {WRONG_PORT}")));
    }
    Ok(response)
}

fn is_unauthenticated(response: &Response<Body>) -> bool {
    response.headers().get("grpc-status").is_some_and(|code| Code::from_bytes(code.as_bytes()) == Code::Unauthenticated)
}

fn was_not_sent(status: &Status) -> bool {
    std::iter::successors(std::error::Error::source(status), |cause| cause.source()).any(|cause| cause.is::<Closed>())
}

/// Commands go on trying after `UNAVAILABLE`, which is of no use once the API server refuses the user.
fn cannot_reconnect(error: anyhow::Error) -> Status {
    let code = match error.downcast_ref::<ContextError>() {
        Some(refusal) if refusal.is_unauthorized() => Code::Unauthenticated,
        Some(refusal) if refusal.is_forbidden() => Code::PermissionDenied,
        _ => Code::Unavailable,
    };
    Status::new(code, format!("{error:#}"))
}
