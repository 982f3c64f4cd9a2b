//! Who may do what: a caller gets no more through podherd than their own RBAC allows.

mod cache;
mod rights;

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use serde::Deserialize;
use tokio::sync::Semaphore;
use tonic::{Code, Request};
use x509_parser::{parse_x509_certificate, x509::AttributeTypeAndValue};

use self::cache::ReviewCache;
pub use self::rights::{Call, CallEffect, call_named};
use crate::{
    cluster::{Api, ApiError, Requester, Right, TokenBucket, User},
    error::{Error, Result},
    model::Interval,
};

/// How many tokens that were valid are remembered as such, and for how long after their last use.
const MAX_KNOWN_TOKENS: u64 = 10_000;
const KNOWN_FOR: Duration = Duration::from_secs(24 * 3600);

/// The `auth` section of the configuration.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AuthConfig {
    pub enabled: bool,
    pub audiences: Vec<String>,
    /// How long an answer of the API server is reused, and how often open streams are checked again.
    pub cache_for: Interval,
}

impl Default for AuthConfig {
    fn default() -> Self {
        Self { enabled: false, audiences: Vec::new(), cache_for: Interval(Duration::from_secs(15)) }
    }
}

/// Checks callers against one cluster. Whatever can't be checked is refused.
#[derive(Clone)]
pub struct Guard {
    api: Api,
    /// For tokens that have yet to be found valid, so that bad ones never use up the allowance of valid callers.
    api_for_new_tokens: Api,
    failures: FailureLimit,
    audiences: Vec<String>,
    /// The user that each token had when it was last valid, by the token's digest.
    known_tokens: moka::future::Cache<Vec<u8>, Arc<User>>,
    /// By the token's digest.
    users: ReviewCache<Vec<u8>, Option<Arc<User>>>,
    decisions: ReviewCache<(Arc<User>, Right), bool>,
}

impl Guard {
    /// Reviews have a rate limit of their own, so that a flood of them can't starve a drain.
    pub fn new(api: &Api, config: &AuthConfig, requests_per_second: u32) -> Self {
        Self {
            api: api.with_own_rate(requests_per_second),
            api_for_new_tokens: api.with_own_rate(requests_per_second),
            failures: FailureLimit::new(requests_per_second),
            audiences: config.audiences.clone(),
            known_tokens: moka::future::Cache::builder().max_capacity(MAX_KNOWN_TOKENS).time_to_idle(KNOWN_FOR).build(),
            users: ReviewCache::new(config.cache_for.0),
            decisions: ReviewCache::new(config.cache_for.0),
        }
    }

    pub async fn authenticate(&self, credentials: &Credentials, peer: Option<SocketAddr>) -> Result<Arc<User>> {
        let token = match credentials {
            Credentials::Certificate { user, expires } if jiff::Timestamp::now() <= *expires => return Ok(user.clone()),
            Credentials::Certificate { .. } => return Err(unauthenticated("the client certificate has expired")),
            Credentials::Token(token) => token,
        };
        let digest = digest(&SHA256, token.as_bytes()).as_ref().to_vec();
        // Boxed, since this large future is seldom run and would be part of every call and every open stream.
        let review = async { Box::pin(self.review(token, digest.clone(), peer)).await };
        let user = self.users.get(digest.clone(), review).await?;
        user.ok_or_else(|| unauthenticated("the cluster does not accept this token; has it expired?"))
    }

    async fn review(&self, token: &str, digest: Vec<u8>, peer: Option<SocketAddr>) -> Result<Option<Arc<User>>> {
        let ask = async |api: &Api, caller: &str| {
            let requester = Requester::named(caller);
            requester.run(api.review_token(token, &self.audiences)).await.map_err(unchecked)
        };
        let user = match (self.known_tokens.get(&digest).await, peer) {
            (Some(earlier), _) => ask(&self.api, &earlier.name).await?,
            (None, Some(peer)) => {
                self.failures.run(peer, ask(&self.api_for_new_tokens, &peer.ip().to_string())).await?
            }
            (None, None) => ask(&self.api_for_new_tokens, "").await?,
        };
        let user = user.map(Arc::new);
        match &user {
            Some(user) => self.known_tokens.insert(digest, user.clone()).await,
            None => self.known_tokens.invalidate(&digest).await,
        }
        Ok(user)
    }

    pub async fn authorize(&self, user: &Arc<User>, rights: &[Right]) -> Result<()> {
        for right in rights {
            // One answer for all namespaces and names spares a review for each of many.
            let is_held_everywhere = rights.len() > 4 && self.allows(user, right.within("").named("")).await?;
            if !is_held_everywhere && !self.allows(user, right.clone()).await? {
                return Err(Error::new(
                    Code::PermissionDenied,
                    "CALLER_FORBIDDEN",
                    format!("{} may not {right}", user.name),
                ));
            }
        }
        Ok(())
    }

    pub async fn allows(&self, user: &Arc<User>, right: Right) -> Result<bool> {
        let review = async { Box::pin(self.api.review_access(user, &right)).await.map_err(unchecked) };
        self.decisions.get((user.clone(), right.clone()), review).await
    }
}

fn unauthenticated(message: &str) -> Error {
    Error::new(Code::Unauthenticated, "UNAUTHENTICATED", message)
}

fn unchecked(error: ApiError) -> Error {
    match error {
        ApiError::RateLimited { .. } => error.into(),
        _ => Error::unavailable("CANNOT_CHECK_ACCESS", format!("podherd cannot check your access: {error}")),
    }
}

/// Not `Debug`, so that a token can't reach a log.
pub enum Credentials {
    Token(String),
    /// TLS has verified it.
    Certificate {
        user: Arc<User>,
        expires: Timestamp,
    },
}

impl Credentials {
    /// A token wins over a certificate, which may be that of a proxy in between.
    pub fn of<T>(request: &Request<T>) -> Result<Self> {
        if let Some(header) = request.metadata().get("authorization") {
            let parts = header.to_str().ok().and_then(|text| text.trim().split_once(' '));
            let (_, token) = parts
                .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
                .ok_or_else(|| unauthenticated("the authorization header must be \"Bearer TOKEN\""))?;
            return Ok(Self::Token(token.trim().into()));
        }
        let chain = request.peer_certs();
        let leaf = chain.as_deref().and_then(|chain| chain.first());
        let leaf = leaf.ok_or_else(|| {
            unauthenticated("send a Kubernetes token as \"authorization: Bearer TOKEN\", or a client certificate")
        })?;
        Self::of_certificate(leaf).ok_or_else(|| unauthenticated("the client certificate has no common name"))
    }

    /// As in Kubernetes, the common name is the user and the organizations are the groups.
    fn of_certificate(der: &[u8]) -> Option<Self> {
        let (_, certificate) = parse_x509_certificate(der).ok()?;
        let text = |attribute: &AttributeTypeAndValue<'_>| {
            attribute.as_str().ok().filter(|it| !it.is_empty()).map(String::from)
        };
        let groups = certificate.subject().iter_organization().filter_map(text).chain(["system:authenticated".into()]);
        let name = certificate.subject().iter_common_name().last().and_then(text)?;
        Some(Self::Certificate {
            user: User { name, groups: groups.collect(), ..User::default() }.into(),
            expires: Timestamp::from_second(certificate.validity().not_after.timestamp()).unwrap_or(Timestamp::MAX),
        })
    }
}

const MAX_PEERS: u64 = 10_000;
const FORGET_AFTER: Duration = Duration::from_secs(60);

/// A connection has a lower limit than its address, which leaves room for others behind the same proxy or NAT.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum RemoteEnd {
    Connection(SocketAddr),
    Address(IpAddr),
}

/// Limits how many bad tokens one peer can have reviewed.
#[derive(Clone)]
struct FailureLimit {
    reviews_per_second: u32,
    peers: moka::future::Cache<RemoteEnd, Arc<Failures>>,
}

struct Failures {
    /// Reviews go a few at a time, since only their answers show whether they count.
    turns: Semaphore,
    /// Only a review that refuses its token is charged.
    allowance: Mutex<TokenBucket>,
}

impl FailureLimit {
    fn new(reviews_per_second: u32) -> Self {
        let peers = moka::future::Cache::builder().max_capacity(MAX_PEERS).time_to_idle(FORGET_AFTER).build();
        Self { reviews_per_second, peers }
    }

    /// Runs `review`, unless too many of the peer's tokens have been refused lately.
    async fn run<T>(&self, peer: SocketAddr, review: impl Future<Output = Result<Option<T>>>) -> Result<Option<T>> {
        let of_address = self.failures_of(RemoteEnd::Address(peer.ip())).await;
        self.failures_of(RemoteEnd::Connection(peer)).await.run(of_address.run(review)).await
    }

    async fn failures_of(&self, peer: RemoteEnd) -> Arc<Failures> {
        let (turns, divisor) = match peer {
            RemoteEnd::Connection(_) => (4, 50),
            RemoteEnd::Address(_) => (16, 5),
        };
        let per_second = self.reviews_per_second.div_ceil(divisor);
        let new = async {
            Arc::new(Failures { turns: Semaphore::new(turns), allowance: TokenBucket::new(per_second).into() })
        };
        self.peers.get_with(peer, new).await
    }
}

impl Failures {
    async fn run<T>(&self, review: impl Future<Output = Result<Option<T>>>) -> Result<Option<T>> {
        let _turn = self.turns.acquire().await;
        if !self.allowance.lock().delay().is_zero() {
            return Err(Error::over_limit("too many tokens from your address were refused; try again in a moment"));
        }
        let outcome = review.await;
        if matches!(outcome, Ok(None)) {
            self.allowance.lock().take();
        }
        outcome
    }
}
