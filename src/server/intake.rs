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
use parking_lot::Mutex;
use tokio::time::timeout;
use tonic::{Code, Status};

use super::{
    access::{Call, Credentials, call_named},
    admission,
    quota::{Caller, Permit, Quotas},
    raw_message::RawMessage,
    service::Service,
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

/// A call's caller, and the memory that it holds until its response has been sent.
#[derive(Clone)]
pub struct Account {
    pub caller: Caller,
    quotas: Quotas,
    permits: Arc<Mutex<Vec<Permit>>>,
}

impl Account {
    pub fn hold(&self, bytes: usize) -> Result<()> {
        let permit = self.quotas.memory(&self.caller, bytes)?;
        self.permits.lock().push(permit);
        Ok(())
    }
}

/// The middleware in front of the gRPC services. Health and reflection pass it as they are.
pub async fn receive(State(service): State<Arc<Service>>, request: Request, next: Next) -> Response {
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
        let account = Account { caller, quotas: service.quotas.clone(), permits: Arc::default() };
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
    let answer = requester.run(next.run(Request::from_parts(parts, message.into_body())));
    let response = if is_urgent {
        answer.await
    } else {
        let turn = service.turns.get_with_by_ref(&account.caller, async { Arc::default() }).await;
        in_turns(&turn, answer).await
    };
    response.map(|body| {
        Body::new(body.map_err(move |error| {
            let _held_by_the_body = &account;
            error
        }))
    })
}

impl Service {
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

/// Polls `work` only while it has the `turn`, so that one caller's calls keep at most one thread busy.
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
