//! Who may do what: a caller gets no more through podherd than their own RBAC allows.

mod cache;
mod credentials;
mod rights;

use std::{sync::Arc, time::Duration};

use ring::digest::{SHA256, digest};
use serde::Deserialize;
use tonic::Code;

use self::cache::ReviewCache;
pub use self::{
    credentials::Credentials,
    rights::{Call, Effect},
};
use crate::{
    cluster::{Api, ApiError, Right, User},
    error::{Error, Result},
    model::Interval,
};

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
    audiences: Vec<String>,
    /// By the token's digest.
    users: ReviewCache<Vec<u8>, Option<Arc<User>>>,
    decisions: ReviewCache<(Arc<User>, Right), bool>,
}

impl Guard {
    /// Reviews have a rate limit of their own, so that a flood of bad tokens can't starve a drain.
    pub fn new(api: &Api, config: &AuthConfig, requests_per_second: u32) -> Self {
        Self {
            api: api.with_own_rate(requests_per_second),
            audiences: config.audiences.clone(),
            users: ReviewCache::new(config.cache_for.0),
            decisions: ReviewCache::new(config.cache_for.0),
        }
    }

    pub async fn authenticate(&self, credentials: &Credentials) -> Result<Arc<User>> {
        let token = match credentials {
            Credentials::Certificate { user, expires } if jiff::Timestamp::now() <= *expires => return Ok(user.clone()),
            Credentials::Certificate { .. } => return Err(unauthenticated("the client certificate has expired")),
            Credentials::Token(token) => token,
        };
        let review = async { Ok(self.api.review_token(token, &self.audiences).await?.map(Arc::new)) };
        let user = self.users.get(digest(&SHA256, token.as_bytes()).as_ref().into(), review).await;
        user.map_err(unchecked)?
            .ok_or_else(|| unauthenticated("the cluster does not accept this token; has it expired?"))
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
        self.decisions.get((user.clone(), right.clone()), self.api.review_access(user, &right)).await.map_err(unchecked)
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
