//! Accepting connections, within `limits.connections` and each address's share of it.

use std::{
    io::{self, IoSlice},
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use axum::serve::Listener;
use futures::Stream;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpStream},
    time::Instant,
};
use tonic::transport::server::{Connected, TcpConnectInfo};

use super::{
    Limits,
    quota::{Permit, Quotas},
};

const WARNING_SPACING: Duration = Duration::from_secs(10);

/// One port's connections. Each port counts its own, so that callers can't use up those of the probes.
pub struct Connections {
    listener: TcpListener,
    quotas: Quotas,
    warned_at: Option<Instant>,
}

/// A connection that counts until it is dropped.
pub struct Connection {
    stream: TcpStream,
    _permit: Permit,
}

impl Connections {
    pub fn new(listener: TcpListener, limits: &Limits) -> Self {
        Self { listener, quotas: Quotas::new(limits), warned_at: None }
    }

    pub fn into_stream(mut self) -> impl Stream<Item = Connection> {
        async_stream::stream! {
            loop {
                yield self.accept().await.0;
            }
        }
    }
}

impl Listener for Connections {
    type Io = Connection;
    type Addr = SocketAddr;

    /// Closes connections that are past the limit. No protocol has begun, so only the log can say why.
    async fn accept(&mut self) -> (Connection, SocketAddr) {
        loop {
            let (stream, peer) = Listener::accept(&mut self.listener).await;
            match self.quotas.connection(&peer.ip().to_string().into()) {
                Ok(permit) => {
                    // This fails only for a connection that is already broken, which its first read shows.
                    let _ = stream.set_nodelay(true);
                    return (Connection { stream, _permit: permit }, peer);
                }
                Err(refusal) if self.warned_at.is_none_or(|at| at.elapsed() >= WARNING_SPACING) => {
                    self.warned_at = Some(Instant::now());
                    tracing::warn!(peer = %peer.ip(), error = refusal.message, "refusing connections");
                }
                Err(_) => {}
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}

impl Connected for Connection {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        self.stream.connect_info()
    }
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
