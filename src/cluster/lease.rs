//! Leases, so that one replica at a time does a piece of work.
//!
//! No two clocks are compared: a lease has expired when a contender has seen it unchanged for its
//! whole duration, and its holder stops working after two thirds of that without a renewal.

use std::time::Duration;

use http::Method;
use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout_at};

use super::{Api, ApiError, api::unless_absent};

#[derive(Clone)]
pub struct Leases {
    api: Api,
    path: String,
    holder: String,
    duration: Duration,
}

/// A lease that this process holds.
pub struct Tenure {
    leases: Leases,
    lease: Lease,
    /// When the last write that succeeded was sent.
    renewed: Instant,
}

impl Leases {
    pub fn new(api: &Api, namespace: &str, duration: Duration) -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "podherd".into());
        Self {
            api: api.with_own_rate(200),
            path: format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"),
            holder: format!("{host}-{:08x}", fastrand::u32(..)),
            duration: Duration::from_secs(duration.as_secs().max(1)),
        }
    }

    /// Waits until the lease is this process's. Fails only where retrying can't help, as with a
    /// missing permission.
    pub async fn acquire(&self, name: &str) -> Result<Tenure, ApiError> {
        let mut unchanged_since = None;
        loop {
            match self.try_acquire(name, &mut unchanged_since).await {
                Ok(Some(tenure)) => return Ok(tenure),
                Err(error) if matches!(error.code(), Some(400 | 403 | 404 | 422)) => return Err(error),
                Ok(None) | Err(_) => sleep(self.duration / 10).await,
            }
        }
    }

    /// Fails where podherd would not be allowed to take and keep a lease. Changes nothing.
    pub async fn check_access(&self) -> Result<(), ApiError> {
        let name = "podherd-access-check";
        let (path, lease) = (self.path_of(name), json!({"metadata": {"name": name}}));
        // Replacing a lease that doesn't exist needs both `update` and `create`.
        let rehearsal = format!("{path}?dryRun=All");
        let (read, written) = tokio::join!(
            self.api.call(Method::GET, &path, None::<&()>),
            self.api.call(Method::PUT, &rehearsal, Some(&lease))
        );
        unless_absent(read).and(written).map(drop)
    }

    async fn try_acquire(
        &self,
        name: &str,
        seen: &mut Option<(Option<String>, Instant)>,
    ) -> Result<Option<Tenure>, ApiError> {
        let current: Option<Lease> =
            unless_absent(self.api.call_json(Method::GET, &self.path_of(name), None::<&()>).await)?;
        let Some(current) = current else {
            let metadata = ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() };
            return self.write(metadata).await.map(Some);
        };
        let version = &current.metadata.resource_version;
        seen.take_if(|(seen, _)| seen != version);
        let (_, since) = seen.get_or_insert_with(|| (version.clone(), Instant::now()));
        let spec = current.spec.unwrap_or_default();
        let duration =
            Duration::from_secs(spec.lease_duration_seconds.and_then(|it| it.try_into().ok()).unwrap_or_default());
        if spec.holder_identity.as_ref() == Some(&self.holder) || since.elapsed() >= duration {
            return self.write(current.metadata).await.map(Some);
        }
        Ok(None)
    }

    /// Creates the lease, or replaces exactly the version in `metadata`.
    async fn write(&self, metadata: ObjectMeta) -> Result<Tenure, ApiError> {
        let (method, path) = match metadata.resource_version {
            Some(_) => (Method::PUT, self.path_of(metadata.name.as_deref().unwrap_or_default())),
            None => (Method::POST, self.path.clone()),
        };
        let spec = LeaseSpec {
            holder_identity: Some(self.holder.clone()),
            lease_duration_seconds: Some(self.duration.as_secs().try_into().unwrap_or(i32::MAX)),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        };
        let renewed = Instant::now();
        let lease = self.api.call_json(method, &path, Some(&Lease { metadata, spec: Some(spec) })).await?;
        Ok(Tenure { leases: self.clone(), lease, renewed })
    }

    fn path_of(&self, name: &str) -> String {
        format!("{}/{name}", self.path)
    }
}

impl Tenure {
    /// Runs `work`, then gives the lease up. If the lease is lost first, drops `work` and returns `None`.
    pub async fn hold<T>(mut self, work: impl Future<Output = T>) -> Option<T> {
        let result = tokio::select! {
            // After a pause, the lease is looked at before the work goes on.
            biased;
            () = self.renew_until_lost() => return None,
            result = work => result,
        };
        let Self { leases, lease: Lease { metadata, .. }, .. } = self;
        let path = leases.path_of(&metadata.name.unwrap_or_default());
        let options = json!({"preconditions": {"uid": metadata.uid, "resourceVersion": metadata.resource_version}});
        // If this fails, the lease expires by itself.
        let _ =
            tokio::time::timeout(Duration::from_secs(1), leases.api.call(Method::DELETE, &path, Some(&options))).await;
        Some(result)
    }

    async fn renew_until_lost(&mut self) {
        let duration = self.leases.duration;
        loop {
            let deadline = self.renewed + duration * 2 / 3;
            let renewal = async {
                sleep(duration / 5).await;
                self.leases.write(self.lease.metadata.clone()).await
            };
            match timeout_at(deadline, renewal).await {
                Ok(Ok(renewed)) => *self = renewed,
                Ok(Err(error)) if error.code() != Some(409) => {}
                _ => return,
            }
        }
    }
}
