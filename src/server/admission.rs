//! The checks that every call passes, and that an open stream goes on passing.

use std::{
    fmt::Debug,
    io::Write,
    net::SocketAddr,
    pin::pin,
    sync::{Arc, LazyLock},
    time::Duration,
};

use futures::{StreamExt, stream::BoxStream};
use prometheus_client::metrics::{counter::Counter, family::Family};
use tokio::time::{Instant, MissedTickBehavior};
use tonic::{Code, Request, Response, Status};

use super::{
    Cluster, RpcService,
    access::{Call, CallEffect, Credentials, Guard},
    limits::{Account, Caller, Permit},
};
use crate::{
    cluster::{Requester, Right, User},
    error::{Error, Result, Steps},
    metrics,
    model::shorten,
};

/// How much of a request goes into the audit log.
const AUDITED_BYTES: usize = 2048;

static CALLS: LazyLock<Family<[(&str, &str); 1], Counter>> =
    LazyLock::new(|| metrics::register("calls", "gRPC calls received", Family::default()));

pub fn declare_metrics() {
    LazyLock::force(&CALLS);
}

pub fn count_call(call: &'static str) {
    CALLS.get_or_create(&[("call", call)]).inc();
}

/// Writes a call's line in the audit log.
pub fn audit(
    call: &str,
    caller: Option<&str>,
    peer: Option<SocketAddr>,
    request: Option<&dyn Debug>,
    refusal: Option<&Error>,
) {
    let beginning = |request| {
        // Formatting stops with an error when the buffer is full.
        let mut buffer = std::io::Cursor::new([0; AUDITED_BYTES + 1]);
        let _ = write!(buffer, "{request:?}");
        shorten(&String::from_utf8_lossy(&buffer.get_ref()[..buffer.position() as usize]), AUDITED_BYTES).into_owned()
    };
    tracing::info!(
        target: "audit",
        call,
        caller,
        peer = peer.map(|peer| peer.to_string()),
        request = request.map(beginning),
        refused = refusal.map(|error| shorten(&error.message, 512).into_owned()),
        "call"
    );
}

/// An admitted call.
pub struct Pass<'a> {
    pub cluster: &'a Cluster,
    pub caller: Caller,
    account: Account,
    grant: Option<Grant>,
    /// Held for as long as the pass is.
    pub mutation: Option<Permit>,
}

/// What the caller has shown, and what it has to go on allowing.
struct Grant {
    guard: Guard,
    credentials: Credentials,
    peer: Option<SocketAddr>,
    user: Arc<User>,
    rights: Vec<Right>,
}

impl Pass<'_> {
    /// Whether the caller also has a right that the call can do without.
    pub async fn allows(&self, right: Right) -> Result<bool> {
        match &self.grant {
            Some(grant) => grant.guard.allows(&grant.user, right).await,
            None => Ok(true),
        }
    }

    /// For an answer that can be large. It counts against the caller's memory until the caller has read it.
    pub fn answer<T: prost::Message>(&self, message: T) -> Result<Response<T>, Status> {
        self.account.hold(message.encoded_len())?;
        Ok(message.into())
    }
}

impl Grant {
    async fn check_again(&self) -> Result<()> {
        let checked = Requester::named(&self.user.name).run(async {
            self.guard.authorize(&self.guard.authenticate(&self.credentials, self.peer).await?, &self.rights).await
        });
        // The stream was fine, so its client should come back.
        Box::pin(checked).await.map_err(|error| match error.code {
            Code::ResourceExhausted => Error::unavailable("CANNOT_CHECK_ACCESS", error),
            _ => error,
        })
    }
}

impl RpcService {
    pub(super) async fn admit<Q: Call>(&self, request: Request<Q>) -> Result<(Pass<'_>, Q)> {
        let account = request.extensions().get::<Account>().cloned();
        let account =
            account.ok_or_else(|| Error::new(Code::Internal, "INTERNAL", "the call has skipped the intake"))?;
        let peer = request.remote_addr();
        let credentials = Credentials::of(&request);
        let request = request.into_inner();
        let mut user = None;
        let checks = async {
            // An unknown cluster's error lists the others, which is not for strangers.
            let cluster = self.cluster(request.cluster());
            let mut grant = None;
            if let Some(guard) = &cluster.as_ref().map_or(&self.clusters[0], |cluster| cluster).guard {
                let credentials = credentials?;
                let user = user.insert(guard.authenticate(&credentials, peer).await?).clone();
                let rights = request.rights(cluster.clone()?.view.namespaces());
                guard.authorize(&user, &rights).await?;
                grant = Some(Grant { guard: guard.clone(), credentials, peer, user, rights });
            }
            let cluster = cluster?;
            for feature in Q::FEATURES {
                cluster.view.features().require(*feature)?;
            }
            let mutation = match request.effect() {
                CallEffect::Changes | CallEffect::Cancels if self.config.read_only => {
                    return Err(Error::precondition(
                        "READ_ONLY",
                        format!("this podherd is read-only and refuses {}", Q::NAME),
                    ));
                }
                CallEffect::Changes | CallEffect::Rehearses => Some(self.quotas.mutation(&account.caller)?),
                CallEffect::Reads | CallEffect::Cancels => None,
            };
            Ok((cluster, grant, mutation))
        };
        let checked = checks.await;

        let user = user.as_ref().map(|user| &*user.name);
        let refusal = checked.as_ref().err();
        if request.effect() != CallEffect::Reads {
            audit(Q::NAME, user, peer, Some(&request), refusal);
        } else if refusal.is_some() {
            audit(Q::NAME, user, peer, None, refusal);
        }
        let (cluster, grant, mutation) = checked?;
        Ok((Pass { cluster, caller: account.caller.clone(), account, grant, mutation }, request))
    }

    /// Opens a stream within the limits. It ends when the caller loses access, and at shutdown with UNAVAILABLE.
    pub(super) async fn stream<T: Send + 'static>(
        &self,
        pass: Pass<'_>,
        open: impl Future<Output = Result<Steps<T>>>,
    ) -> Result<BoxStream<'static, Result<T, Status>>> {
        let permits = (self.quotas.stream(&pass.caller)?, pass.mutation);
        let mut steps = open.await?;
        let (grant, stopping, period) = (pass.grant, self.lifecycle.stopping(), self.config.auth.cache_for.0);
        let stream = async_stream::try_stream! {
            let (_permits, mut stopping, mut checks) = (permits, pin!(stopping), every(period));
            loop {
                let step = tokio::select! {
                    biased;
                    () = &mut stopping => Some(Err(Error::shutting_down())),
                    // Nothing is sent while the check runs.
                    _ = checks.tick(), if grant.is_some() => match &grant {
                        Some(grant) if let Err(error) = grant.check_again().await => Some(Err(error)),
                        _ => continue,
                    },
                    step = steps.next() => step,
                };
                let Some(step) = step else { break };
                yield step?;
            }
        };
        Ok(stream.boxed())
    }
}

/// Ticks after each `period`, and makes up for none that it missed.
pub fn every(period: Duration) -> tokio::time::Interval {
    let mut interval = tokio::time::interval_at(Instant::now() + period, period);
    interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
    interval
}
