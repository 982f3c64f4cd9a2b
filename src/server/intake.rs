//! What happens to a call before its message is decoded: the caller is authenticated, and the message is read
//! within the caller's share of memory.

use std::{pin::pin, sync::Arc, task::Poll, time::Duration};

use axum::{
    body::Body,
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use http_body_util::BodyExt;
use prost::encoding::{DecodeContext, decode_key, skip_field};
use tokio::time::timeout;
use tonic::{Code, Status};

use super::{
    RpcService,
    access::{Call, Credentials, call_named},
    admission,
    limits::{Account, Caller},
    response_body::ResponseBody,
};
use crate::{
    api::CancelDrainRequest,
    cluster::Requester,
    error::{Error, Result},
};

const PATH_PREFIX: &str = "/podherd.v1.PodLifecycleService/";
/// What a call is reckoned to take in memory: so much for itself, for each byte of its message, and for each field.
const BYTES_FOR_A_CALL: usize = 4 << 10;
const BYTES_FOR_A_BYTE: usize = 2;
const BYTES_FOR_A_FIELD: usize = 64;
/// How far into a stranger's message the name of its cluster is looked for. Clients send it first.
const CLUSTER_WITHIN_BYTES: usize = 16 << 10;
const STRANGER_PATIENCE: Duration = Duration::from_secs(10);
/// No real request to cancel is longer.
const URGENT_BYTES: usize = 1 << 10;

/// The middleware in front of the gRPC services. Health and reflection pass it as they are.
pub async fn receive(State(service): State<Arc<RpcService>>, request: Request, next: Next) -> Response {
    let Some(call) = request.uri().path().strip_prefix(PATH_PREFIX).and_then(call_named) else {
        return next.run(request).await;
    };
    admission::count_call(call);
    let (mut parts, body) = request.into_parts();
    let head = tonic::Request::from_http(http::Request::from_parts(parts.clone(), ()));
    let mut message = RawMessage::new(body);
    let is_urgent = call == CancelDrainRequest::NAME;

    let mut user = None;
    let checks = async {
        let address: Caller = head.remote_addr().map(|peer| peer.ip().to_string()).unwrap_or_default().into();
        user = service.authenticate(&head, &mut message, &address).await?;
        let caller = user.clone().unwrap_or(address);
        let account = Account::new(caller, service.quotas.clone());
        service.read(&mut message, &account, is_urgent).await?;
        Ok::<_, Error>(account)
    };
    let account = match checks.await {
        Ok(account) => account,
        Err(error) => {
            admission::audit(call, user.as_deref(), head.remote_addr(), None, Some(&error));
            return Status::from(error).into_http();
        }
    };

    parts.extensions.insert(account.clone());
    let requester = Requester { caller: account.caller.clone(), is_urgent };
    let answer = requester.clone().run(next.run(Request::from_parts(parts, message.into_body())));
    let response = if is_urgent {
        answer.await
    } else {
        let turn = service.turns.get_with_by_ref(&account.caller, async { Arc::default() }).await;
        in_turns(&turn, answer).await
    };
    response.map(|body| Body::new(ResponseBody::new(body, requester, account)))
}

impl RpcService {
    /// The user's name. `None` without authentication.
    async fn authenticate(
        &self,
        head: &tonic::Request<()>,
        message: &mut RawMessage,
        address: &Caller,
    ) -> Result<Option<Caller>> {
        let Some(mut guard) = self.clusters[0].guard.as_ref() else { return Ok(None) };
        let credentials = Credentials::of(head)?;
        // A token goes only to the cluster that it is meant for.
        if self.clusters.len() > 1 {
            let wanted = message.read_length().await?.min(CLUSTER_WITHIN_BYTES);
            // Most messages come in one piece, and so need no room that strangers could take.
            if !message.has(wanted) {
                let _permit = self.quotas.unauthenticated_call(address)?;
                let late = |_| Error::new(Code::DeadlineExceeded, "REQUEST_BROKEN", "the request has stalled halfway");
                timeout(STRANGER_PATIENCE, message.read(wanted)).await.map_err(late)??;
            }
            guard = self.cluster(message.cluster()).ok().and_then(|cluster| cluster.guard.as_ref()).unwrap_or(guard);
        }
        Ok(Some(guard.authenticate(&credentials, head.remote_addr()).await?.name.as_str().into()))
    }

    async fn read(&self, message: &mut RawMessage, account: &Account, is_urgent: bool) -> Result<()> {
        let length = message.read_length().await?;
        // tonic refuses it by its length alone.
        if length > self.config.limits.request_bytes.get() {
            return Ok(());
        }
        if is_urgent && length <= URGENT_BYTES {
            return message.read_rest().await;
        }
        account.hold(BYTES_FOR_A_CALL + length * BYTES_FOR_A_BYTE)?;
        message.read_rest().await?;
        account.hold(message.count_fields() * BYTES_FOR_A_FIELD)
    }
}

/// Runs `work` in turns with the caller's other calls, so that together they keep at most one thread busy.
///
/// A turn is one poll: from being woken to the next wait. It is not held during the wait, so a call that waits for
/// the API server holds up no other.
async fn in_turns<T>(turn: &tokio::sync::Mutex<()>, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    loop {
        let held = turn.lock().await;
        if let Poll::Ready(result) = futures::poll!(&mut work) {
            return result;
        }
        drop(held);
        futures::pending!();
    }
}

/// A flag for compression, and the message's length.
const HEADER_BYTES: usize = 5;
/// The number of `cluster` in every request.
const CLUSTER_TAG: u32 = 1;

/// A call's one gRPC message, read a step at a time and not decoded.
pub struct RawMessage {
    body: Body,
    /// With the header.
    bytes: Vec<u8>,
    has_ended: bool,
}

impl RawMessage {
    pub fn new(body: Body) -> Self {
        Self { body, bytes: Vec::new(), has_ended: false }
    }

    /// Whether this many of the message's bytes have been read.
    pub fn has(&self, count: usize) -> bool {
        self.bytes.len() >= HEADER_BYTES + count
    }

    /// Reads until it `has` this many, or the request ends.
    pub async fn read(&mut self, count: usize) -> Result<()> {
        self.read_at_least(HEADER_BYTES + count).await
    }

    async fn read_at_least(&mut self, count: usize) -> Result<()> {
        while self.bytes.len() < count && !self.has_ended {
            let frame = self.body.frame().await.transpose();
            match frame.map_err(|_| Error::new(Code::Cancelled, "REQUEST_BROKEN", "the request broke off"))? {
                Some(frame) => self.bytes.extend_from_slice(&frame.into_data().unwrap_or_default()),
                None => self.has_ended = true,
            }
        }
        Ok(())
    }

    /// The length that the message claims to have.
    pub async fn read_length(&mut self) -> Result<usize> {
        self.read_at_least(HEADER_BYTES).await?;
        let length = self.bytes.get(1..).and_then(<[u8]>::first_chunk).map_or(0, |bytes| u32::from_be_bytes(*bytes));
        Ok(length as usize)
    }

    /// Reads to the request's end, and keeps its first message.
    pub async fn read_rest(&mut self) -> Result<()> {
        let end = HEADER_BYTES + self.read_length().await?;
        self.bytes.reserve_exact(end.saturating_sub(self.bytes.len()));
        self.read_at_least(end + 1).await?;
        self.bytes.truncate(end);
        Ok(())
    }

    /// The cluster's name, as far as what has been read shows it.
    pub fn cluster(&self) -> &str {
        let mut field = self.fields().filter(|(tag, _)| *tag == CLUSTER_TAG).last().map_or(&[][..], |(_, field)| field);
        prost::decode_length_delimiter(&mut field).ok().and_then(|_| str::from_utf8(field).ok()).unwrap_or_default()
    }

    /// Each item of a list of strings counts as one.
    pub fn count_fields(&self) -> usize {
        self.fields().count()
    }

    pub fn into_body(self) -> Body {
        self.bytes.into()
    }

    /// Each field's number and what follows its key, up to the first that is cut off or malformed.
    fn fields(&self) -> impl Iterator<Item = (u32, &[u8])> {
        let mut rest = self.bytes.get(HEADER_BYTES..).unwrap_or_default();
        std::iter::from_fn(move || {
            let (tag, wire_type) = decode_key(&mut rest).ok()?;
            let field = rest;
            skip_field(wire_type, tag, &mut rest, DecodeContext::default()).ok()?;
            Some((tag, &field[..field.len() - rest.len()]))
        })
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use prost_reflect::DescriptorPool;

    use super::*;
    use crate::api::{self, ListTasksRequest};

    #[test]
    fn every_request_has_its_cluster_where_it_is_looked_for() {
        let pool = DescriptorPool::decode(api::DESCRIPTORS).unwrap();
        for method in pool.get_service_by_name("podherd.v1.PodLifecycleService").unwrap().methods() {
            assert_eq!(method.input().get_field(CLUSTER_TAG).unwrap().name(), "cluster", "{}", method.name());
        }
    }

    #[tokio::test]
    async fn a_message_that_is_cut_off_anywhere_shows_its_whole_fields() {
        let request = ListTasksRequest { cluster: "east".into(), keys: vec!["k".into(); 3], ..Default::default() };
        let whole = [vec![0, 0, 0, 0, request.encoded_len() as u8], request.encode_to_vec()].concat();
        let mut seen = Vec::new();
        for end in 0..=whole.len() {
            let mut message = RawMessage::new(whole[..end].to_vec().into());
            message.read_rest().await.unwrap();
            seen.push(format!("{} {}", message.cluster(), message.count_fields()));
        }
        seen.dedup();
        assert_eq!(seen, [" 0", "east 1", "east 2", "east 3", "east 4"]);
    }
}
