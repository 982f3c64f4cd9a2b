//! Opening one connection, and finding out why where that fails. No credential but a certificate is sent here.

use std::{fmt, net::IpAddr, sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use http::{Uri, uri::Scheme};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tonic::transport::{Channel, Endpoint};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use super::{breaks::is_from_transport, install::with_needed_rights, tls::Tls};
use crate::cluster::{ContextError, KubeContext};

pub const NOT_GRPC: &str = "it does not answer as a gRPC server; is that podherd's gRPC port, by default 50051?";
const CLOSES_AT_ONCE: &str = "it closes new connections at once, as podherd does at limits.connections \
    or limits.connections_per_caller, and a proxy does that has no server";
const REFUSAL_TIMEOUT: Duration = Duration::from_millis(500);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const KEEPALIVE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Address {
    /// As the user gave it.
    text: String,
    uri: Uri,
}

#[derive(Clone)]
pub struct Replica {
    pub context: Arc<KubeContext>,
    pub namespace: String,
    pub pod: String,
    pub port: u16,
    /// The Secret with its certificate.
    pub tls_secret: Option<String>,
}

#[derive(Clone)]
pub enum Peer {
    Address(Address),
    Replica(Replica),
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

impl Address {
    pub fn parse(text: &str, has_tls_flags: bool) -> anyhow::Result<Self> {
        let authority = text.split_once("://").map_or(text, |(_, authority)| authority);
        let scheme = if has_tls_flags || text.starts_with("https://") { Scheme::HTTPS } else { Scheme::HTTP };
        let uri = format!("{scheme}://{authority}").parse().with_context(|| format!("{text:?} is not an address"))?;
        Ok(Self { text: text.into(), uri })
    }

    pub fn uses_tls(&self) -> bool {
        self.uri.scheme() == Some(&Scheme::HTTPS)
    }

    pub fn host(&self) -> &str {
        self.uri.host().unwrap_or_default().trim_matches(['[', ']'])
    }

    pub fn is_loopback(&self) -> bool {
        self.host() == "localhost" || self.host().parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    }

    /// hyper's connector tries a name's IPv4 and IPv6 addresses side by side.
    async fn connect(&self) -> anyhow::Result<TcpStream> {
        let mut tcp = hyper_util::client::legacy::connect::HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        Ok(tower::ServiceExt::oneshot(tcp, self.uri.clone()).await?.into_inner())
    }

    /// Whether the server hangs up before anything has been sent to it.
    async fn closes_at_once(&self) -> bool {
        let Ok(mut stream) = self.connect().await else { return false };
        matches!(timeout(REFUSAL_TIMEOUT, stream.read_u8()).await, Ok(Err(_)))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Replica(it) => write!(f, "the pod {}/{} in the context {}", it.namespace, it.pod, it.context.name),
        }
    }
}

impl Peer {
    /// A channel on which the server has answered once.
    pub async fn dial(&self, tls: Option<&Tls>) -> anyhow::Result<Channel> {
        let stream = self.stream().await.map_err(|error| self.unreachable(error))?;
        let error = match self.greet(stream, tls).await {
            Ok(channel) => return Ok(channel),
            Err(error) => error,
        };
        let mut advice = tls.and_then(|tls| tls.advice(&error));
        if advice.is_none() && !error.is::<NoAnswer>() {
            advice = timeout(HANDSHAKE_TIMEOUT, self.find_cause(tls.is_some())).await.ok().flatten().map(String::from);
        }
        Err(self.unreachable(advice.map_or(error, anyhow::Error::msg)))
    }

    async fn stream(&self) -> anyhow::Result<Box<dyn Stream>> {
        Ok(match self {
            Self::Address(address) => Box::new(address.connect().await?),
            Self::Replica(Replica { context, namespace, pod, port, .. }) => {
                Box::new(context.forward(namespace, pod, *port).await.map_err(with_needed_rights)?)
            }
        })
    }

    /// Makes a health check. Only an answer shows that the two ends agree on TLS, and on the client certificate.
    async fn greet(&self, stream: Box<dyn Stream>, tls: Option<&Tls>) -> anyhow::Result<Channel> {
        let greeting = async {
            let channel = self.channel(stream, tls).await?;
            match HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await {
                Err(status) if is_from_transport(&status) => Err(status.into()),
                // A proxy in between may well not pass the health service on.
                _ => Ok(channel),
            }
        };
        timeout(HANDSHAKE_TIMEOUT, greeting).await.map_err(|_| NoAnswer)?
    }

    /// A channel over this one stream. It fails once that ends, so that the next one can lead to another replica.
    async fn channel(&self, mut stream: Box<dyn Stream>, tls: Option<&Tls>) -> anyhow::Result<Channel> {
        if let Some(tls) = tls {
            stream = Box::new(tls.handshake(stream).await?);
        }
        let authority = match self {
            Self::Address(address) => address.uri.authority().map_or("", |authority| authority.as_str()),
            Self::Replica(_) => "localhost",
        };
        let origin = format!("{}://{authority}", if tls.is_some() { "https" } else { "http" }).parse()?;
        // tonic is told of no TLS, or it would add its own.
        let endpoint = Endpoint::from_static("http://localhost").origin(origin).http2_keep_alive_interval(KEEPALIVE);
        let mut stream = Some(TokioIo::new(stream));
        let connector = tower::service_fn(move |_: Uri| std::future::ready(stream.take().ok_or(Closed)));
        Ok(endpoint.connect_with_connector(connector).await?)
    }

    /// Finds out whether the server takes no connection, or speaks the other way, with or without TLS.
    async fn find_cause(&self, tried_tls: bool) -> Option<&'static str> {
        if let Self::Address(address) = self
            && address.closes_at_once().await
        {
            return Some(CLOSES_AT_ONCE);
        }
        let stream = self.stream().await.ok()?;
        if tried_tls {
            let advice = "it does not use TLS; leave out https://, --ca-file, --cert-file and --tls-server-name, \
                and their PODHERD_ variables";
            self.greet(stream, None).await.is_ok().then_some(advice)
        } else {
            let advice =
                "it uses TLS; pass --ca-file with its CA, or --server https://HOST:PORT if the system has that";
            Some(if Tls::is_spoken_on(stream).await { advice } else { NOT_GRPC })
        }
    }

    fn unreachable(&self, error: anyhow::Error) -> anyhow::Error {
        let message = format!("cannot reach podherd at {self}: {}", error.root_cause());
        match error.downcast_ref::<ContextError>() {
            Some(refusal) => ContextError { code: refusal.code, message }.into(),
            None => anyhow!(message),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("it did not answer in time")]
struct NoAnswer;

/// A call was not sent, since its channel's stream had ended.
#[derive(Debug, thiserror::Error)]
#[error("the connection was closed")]
pub struct Closed;
