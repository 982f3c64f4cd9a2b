//! A connection to the API server that is read in few, large pieces.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use hyper_util::client::legacy::connect::{Connected, Connection};
use tokio::{
    io::{AsyncRead, AsyncWrite, BufReader, ReadBuf},
    time::{Instant, Sleep, sleep},
};

/// rustls asks for 4 KiB at a time, which would be four system calls for each pod.
const BUFFER_BYTES: usize = 128 << 10;
/// This much with no lull is a list or a burst of events. A trickle of events never reaches it, and is not delayed.
const FLOOD_BYTES: usize = 256 << 10;
const LULL: Duration = Duration::from_millis(4);
const REST: Duration = Duration::from_millis(4);

pub struct Socket<S>(BufReader<Paced<S>>);

impl<S: AsyncRead + Unpin> Socket<S> {
    pub fn new(stream: S) -> Self {
        let paced = Paced { stream, last_read: Instant::now(), bytes_since_lull: 0, rest: None };
        Self(BufReader::with_capacity(BUFFER_BYTES, paced))
    }

    fn stream(&mut self) -> Pin<&mut S> {
        Pin::new(&mut self.0.get_mut().stream)
    }
}

/// podherd reads faster than the API server writes, and so would be woken for each pod of a flood.
/// Resting whenever it has caught up with one lets the next read bring many.
struct Paced<S> {
    stream: S,
    last_read: Instant,
    bytes_since_lull: usize,
    rest: Option<Pin<Box<Sleep>>>,
}

impl<S: AsyncRead + Unpin> AsyncRead for Paced<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if let Some(rest) = &mut self.rest {
            ready!(rest.as_mut().poll(cx));
            self.rest = None;
            // Its own rest is no lull.
            self.last_read += REST;
        }
        let room = buffer.remaining();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;

        let now = Instant::now();
        if now - std::mem::replace(&mut self.last_read, now) > LULL {
            self.bytes_since_lull = 0;
        }
        self.bytes_since_lull = self.bytes_since_lull.saturating_add(room - buffer.remaining());
        let has_caught_up = buffer.remaining() > 0;
        self.rest = (has_caught_up && self.bytes_since_lull >= FLOOD_BYTES).then(|| Box::pin(sleep(REST)));
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Socket<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Socket<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.stream().poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.stream().poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.get_ref().stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream().poll_shutdown(cx)
    }
}

impl<S: AsyncRead + Connection + Unpin> Connection for Socket<S> {
    fn connected(&self) -> Connected {
        self.0.get_ref().stream.connected()
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

    use super::*;

    const POD: usize = 13 << 10;

    /// How long, by the paused clock, `size` bytes take to come through.
    async fn pass(size: usize, server: &mut DuplexStream, socket: &mut Socket<DuplexStream>) -> Duration {
        let (began, sent) = (Instant::now(), Vec::from_iter((0..size).map(|at| (at % 251) as u8)));
        server.write_all(&sent).await.unwrap();
        let mut received = vec![0; size];
        for piece in received.chunks_mut(4096) {
            socket.read_exact(piece).await.unwrap();
        }
        assert!(received == sent);
        began.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_reader_that_has_caught_up_with_a_flood_rests() {
        let (mut server, client) = duplex(8 << 20);
        let mut socket = Socket::new(client);
        for _ in 0..100 {
            sleep(LULL * 2).await;
            assert_eq!(pass(POD, &mut server, &mut socket).await, Duration::ZERO, "a steady trickle");
        }

        assert_eq!(pass(300 * POD, &mut server, &mut socket).await, Duration::ZERO, "a backlog");
        assert_eq!(pass(POD, &mut server, &mut socket).await, REST, "the flood goes on");

        sleep(REST + LULL * 2).await;
        for _ in 0..2 {
            assert_eq!(pass(POD, &mut server, &mut socket).await, Duration::ZERO, "the flood is over");
        }
    }
}
