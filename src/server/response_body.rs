//! The body of a call's response. It is made only as fast as the caller reads it, and on that caller's account.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    task::{Context, Poll},
};

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use futures::task::AtomicWaker;
use hyper::body::{Frame, SizeHint};

use super::limits::Account;
use crate::cluster::Requester;

/// No more is made while this much waits to be written to the connection. By itself, HTTP/2 would take 400 KiB of
/// each stream whose caller grants that and does not read.
const MAX_UNSENT_BYTES: usize = 16 << 10;

pub struct ResponseBody {
    body: Body,
    requester: Requester,
    unsent: Arc<Unsent>,
    _account: Account,
}

#[derive(Default)]
struct Unsent {
    bytes: AtomicUsize,
    /// Woken when there is room again.
    body: AtomicWaker,
}

/// Counts as unsent until HTTP/2 drops it.
struct Chunk {
    bytes: Bytes,
    unsent: Arc<Unsent>,
}

impl ResponseBody {
    pub fn new(body: Body, requester: Requester, account: Account) -> Self {
        Self { body, requester, unsent: Arc::default(), _account: account }
    }

    fn has_room(&self) -> bool {
        self.unsent.bytes.load(Ordering::SeqCst) < MAX_UNSENT_BYTES
    }

    fn count(&self, bytes: Bytes) -> Bytes {
        self.unsent.bytes.fetch_add(bytes.len(), Ordering::SeqCst);
        Bytes::from_owner(Chunk { bytes, unsent: self.unsent.clone() })
    }
}

impl HttpBody for ResponseBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let this = self.get_mut();
        if !this.has_room() {
            this.unsent.body.register(cx.waker());
            if !this.has_room() {
                return Poll::Pending;
            }
        }
        let frame = this.requester.during(|| Pin::new(&mut this.body).poll_frame(cx));
        frame.map_ok(|frame| frame.map_data(|bytes| this.count(bytes)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl AsRef<[u8]> for Chunk {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        self.unsent.bytes.fetch_sub(self.bytes.len(), Ordering::SeqCst);
        self.unsent.body.wake();
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, stream};
    use http_body_util::BodyExt;

    use super::*;
    use crate::server::{Limits, limits::Quotas};

    #[tokio::test]
    async fn an_endless_stream_stops_while_its_chunks_are_unsent_and_goes_on_once_they_are() {
        let endless = Body::from_stream(stream::repeat_with(|| Ok::<_, axum::Error>(vec![0; 1024])));
        let account = Account::new("caller".into(), Quotas::new(&Limits::default()));
        let mut body = ResponseBody::new(endless, Requester::named("caller"), account);

        let unsent = Vec::from_iter(std::iter::from_fn(|| body.frame().now_or_never()).take(1000));
        assert_eq!(unsent.len() * 1024, MAX_UNSENT_BYTES);

        let next = tokio::spawn(async move { body.frame().await.is_some() });
        tokio::task::yield_now().await;
        assert!(!next.is_finished());
        drop(unsent);
        assert!(next.await.unwrap());
    }
}
