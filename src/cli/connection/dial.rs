//! Opening one connection, and telling one that broke from the server's own refusal.
//!
//! No credential but a certificate is sent here.

use std::{fmt, net::IpAddr, time::Duration};

use anyhow::{Context, anyhow};
use http::{Uri, uri::Scheme};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tonic::{
    Status,
    transport::{Channel, Endpoint},
};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use super::{client_tls::ClientTls, install::Replica};
use crate::cluster::ContextError;

pub const WRONG_PORT: &str = "is that podherd's gRPC port, by default 50051?";
/// For a server that takes the connection and then ends it, which looks much the same whatever the cause.
const HANG_UP_HINT: &str = "If it uses TLS, pass --ca-file or --server https://HOST:PORT. If it does not, leave out \
    https://, --ca-file, --cert-file, --tls-server-name and their PODHERD_ variables. podherd also hangs up at \
    limits.connections and limits.connections_per_caller";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const KEEPALIVE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct ServerAddress {
    /// As the user gave it.
    text: String,
    uri: Uri,
}

#[derive(Clone)]
pub enum Peer {
    Address(ServerAddress),
    Replica(Replica),
}

trait ByteStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> ByteStream for T {}

impl ServerAddress {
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
}

impl fmt::Display for ServerAddress {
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
    pub async fn dial(&self, tls: Option<&ClientTls>) -> anyhow::Result<Channel> {
        let stream = self.stream().await.map_err(|error| self.unreachable(error))?;
        let error = match self.greet(stream, tls).await {
            Ok(channel) => return Ok(channel),
            Err(error) => error,
        };
        let cause = match tls.and_then(|tls| tls.advice(&error)) {
            Some(advice) => anyhow!(advice),
            None if error.is::<NoAnswer>() => error,
            None => anyhow!("{}; {WRONG_PORT} {HANG_UP_HINT}", error.root_cause()),
        };
        Err(self.unreachable(cause))
    }

    async fn stream(&self) -> anyhow::Result<Box<dyn ByteStream>> {
        Ok(match self {
            Self::Address(address) => Box::new(address.connect().await?),
            Self::Replica(replica) => Box::new(replica.forward().await?),
        })
    }

    /// Makes a health check. Only an answer shows that the two ends agree on TLS, and on the client certificate.
    async fn greet(&self, stream: Box<dyn ByteStream>, tls: Option<&ClientTls>) -> anyhow::Result<Channel> {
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
    async fn channel(&self, mut stream: Box<dyn ByteStream>, tls: Option<&ClientTls>) -> anyhow::Result<Channel> {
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

pub fn is_from_transport(status: &Status) -> bool {
    std::error::Error::source(status).is_some()
}

/// The server's words, where it ended the stream itself. HTTP/2's would only mislead.
pub fn cause_of_break(status: &Status) -> &str {
    if is_from_transport(status) { "the connection broke" } else { status.message() }
}
