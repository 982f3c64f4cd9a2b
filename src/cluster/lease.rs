//! Leases, so that one replica at a time does a piece of work.
//!
//! No two clocks are compared: a lease has expired when a contender has seen it unchanged for its
//! whole duration, and its holder stops working after two thirds of that without a renewal.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta, OwnerReference},
};
use kube::api::{DeleteParams, GetParams, PostParams, Preconditions};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Api, ApiError,
    api_server::{Built, collection_of, create, unless_absent},
};
use crate::model::Node;

#[derive(Clone)]
pub struct Leases {
    api: Api,
    namespace: String,
    collection: kube::core::Request,
    holder: String,
    duration: Duration,
}

/// A lease to contend for. Clones share their owners.
#[derive(Clone)]
pub struct LeaseClaim {
    name: String,
    owners: Arc<Mutex<Vec<OwnerReference>>>,
}

impl LeaseClaim {
    pub fn new(name: String) -> Self {
        Self { name, owners: Arc::default() }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// From the next write on, these nodes own the lease, so that Kubernetes deletes it with the last of them.
    pub fn set_owners<'a>(&self, nodes: impl IntoIterator<Item = &'a Node>) {
        // `blockOwnerDeletion` stays unset, since it can need a right to the node's finalizers.
        let reference = |node: &Node| OwnerReference {
            api_version: "v1".into(),
            kind: "Node".into(),
            name: node.meta.name.to_string(),
            uid: node.meta.uid.to_string(),
            ..OwnerReference::default()
        };
        *self.owners.lock() = nodes.into_iter().map(reference).collect();
    }
}

/// One version of a lease that nobody holds, and that only keeps data. A blank one stands for a lease that is absent.
#[derive(Clone, Default)]
pub struct DataLease {
    pub annotations: BTreeMap<String, String>,
    metadata: ObjectMeta,
}

impl From<Lease> for DataLease {
    fn from(Lease { mut metadata, .. }: Lease) -> Self {
        Self { annotations: metadata.annotations.take().unwrap_or_default(), metadata }
    }
}

/// A lease that this process holds.
#[derive(Clone)]
pub struct LeaseGuard {
    leases: Leases,
    claim: LeaseClaim,
    lease: Lease,
    /// When the last write that succeeded was sent.
    renewed: Instant,
}

/// The version of another's lease that was last read, and since when it has been seen unchanged.
struct Observed {
    version: Option<String>,
    since: Instant,
}

impl Observed {
    /// Notes that `lease` was just read.
    fn update<'a>(observed: &'a mut Option<Self>, lease: &Lease) -> &'a Self {
        let version = &lease.metadata.resource_version;
        if observed.as_ref().is_some_and(|earlier| earlier.version != *version) {
            *observed = None;
        }
        observed.get_or_insert_with(|| Self { version: version.clone(), since: Instant::now() })
    }

    fn has_expired(&self, lease: &Lease) -> bool {
        let seconds = lease.spec.as_ref().and_then(|spec| u64::try_from(spec.lease_duration_seconds?).ok());
        self.since.elapsed() >= Duration::from_secs(seconds.unwrap_or_default())
    }
}

impl Leases {
    pub fn new(api: &Api, namespace: &str, duration: Duration) -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "podherd".into());
        Self {
            api: api.with_own_rate(200),
            namespace: namespace.into(),
            collection: collection_of::<Lease>(Some(namespace)),
            holder: format!("{host}-{:08x}", fastrand::u32(..)),
            duration: Duration::from_secs(duration.as_secs().max(1)),
        }
    }

    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    pub async fn read_data(&self, name: &str) -> Result<DataLease, ApiError> {
        Ok(self.read(name).await?.map(DataLease::from).unwrap_or_default())
    }

    /// Stores the annotations, or deletes the lease if there are none. 409 if it has changed since it was read.
    pub async fn write_data(&self, name: &str, data: DataLease) -> Result<DataLease, ApiError> {
        if data.annotations.is_empty() {
            return self.delete(&data.metadata).await.map(|()| DataLease::default());
        }
        let metadata = ObjectMeta { name: Some(name.into()), annotations: Some(data.annotations), ..data.metadata };
        self.put(name, &Lease { metadata, spec: None }).await.map(DataLease::from)
    }

    /// Waits until the lease is this process's. Fails only where retrying can't help, as with a
    /// missing permission.
    pub async fn acquire(&self, claim: &LeaseClaim) -> Result<LeaseGuard, ApiError> {
        let mut observed = None;
        loop {
            match self.try_acquire(claim, &mut observed).await {
                Ok(Some(guard)) => return Ok(guard),
                Err(error) if error.is_lasting() => return Err(error),
                Ok(None) | Err(_) => sleep(self.duration / 10).await,
            }
        }
    }

    /// Waits until the lease is gone, and deletes it if it expires first. This is for a lease whose work is over.
    /// Fails only where retrying can't help.
    pub async fn delete_once_expired(&self, name: &str) -> Result<(), ApiError> {
        let mut observed = None;
        loop {
            match self.try_delete(name, &mut observed).await {
                Ok(true) => return Ok(()),
                Err(error) if error.is_lasting() => return Err(error),
                Ok(false) | Err(_) => sleep(self.duration / 10).await,
            }
        }
    }

    /// Fails where podherd would not be allowed to take and keep a lease. Changes nothing.
    pub async fn check_access(&self) -> Result<(), ApiError> {
        let name = "podherd-access-check";
        let lease = Lease { metadata: ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() }, spec: None };
        // Replacing a lease that doesn't exist needs both `update` and `create`.
        let dry_run = self.replace(name, &lease, &PostParams { dry_run: true, ..PostParams::default() });
        let (read, written) = tokio::join!(self.read(name), self.api.execute(dry_run));
        read.and(written).map(drop)
    }

    /// Takes the lease if it is absent, expired or this process's already.
    async fn try_acquire(
        &self,
        claim: &LeaseClaim,
        observed: &mut Option<Observed>,
    ) -> Result<Option<LeaseGuard>, ApiError> {
        let Some(current) = self.read(&claim.name).await? else {
            return self.write(claim, ObjectMeta::default()).await.map(Some);
        };
        let seen = Observed::update(observed, &current);
        let holder = current.spec.as_ref().and_then(|spec| spec.holder_identity.as_ref());
        if seen.has_expired(&current) || holder == Some(&self.holder) {
            return self.write(claim, current.metadata).await.map(Some);
        }
        Ok(None)
    }

    /// Deletes the lease if it has expired. Returns whether it is gone.
    async fn try_delete(&self, name: &str, observed: &mut Option<Observed>) -> Result<bool, ApiError> {
        let Some(current) = self.read(name).await? else { return Ok(true) };
        let seen = Observed::update(observed, &current);
        if !seen.has_expired(&current) {
            return Ok(false);
        }
        self.delete(&current.metadata).await?;
        Ok(true)
    }

    async fn read(&self, name: &str) -> Result<Option<Lease>, ApiError> {
        unless_absent(self.api.execute_json(self.collection.get(name, &GetParams::default())).await)
    }

    /// Deletes exactly this version of a lease.
    async fn delete(&self, lease: &ObjectMeta) -> Result<(), ApiError> {
        let version = Preconditions { uid: lease.uid.clone(), resource_version: lease.resource_version.clone() };
        let name = lease.name.as_deref().unwrap_or_default();
        let request = self.collection.delete(name, &DeleteParams::default().preconditions(version));
        unless_absent(self.api.execute(request).await).map(drop)
    }

    /// Creates the lease, or replaces exactly the version in `metadata`.
    async fn write(&self, claim: &LeaseClaim, mut metadata: ObjectMeta) -> Result<LeaseGuard, ApiError> {
        metadata.name = Some(claim.name.clone());
        let owners = claim.owners.lock().clone();
        if !owners.is_empty() {
            metadata.owner_references = Some(owners);
        }
        let spec = LeaseSpec {
            holder_identity: Some(self.holder.clone()),
            lease_duration_seconds: Some(self.duration.as_secs().try_into().unwrap_or(i32::MAX)),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        };
        let renewed = Instant::now();
        let lease = self.put(&claim.name, &Lease { metadata, spec: Some(spec) }).await?;
        Ok(LeaseGuard { leases: self.clone(), claim: claim.clone(), lease, renewed })
    }

    async fn put(&self, name: &str, lease: &Lease) -> Result<Lease, ApiError> {
        let request = match lease.metadata.resource_version {
            Some(_) => self.replace(name, lease, &PostParams::default()),
            None => create(&self.collection, lease),
        };
        self.api.execute_json(request).await
    }

    fn replace(&self, name: &str, lease: &Lease, parameters: &PostParams) -> Built {
        let body = serde_json::to_vec(lease).map_err(kube::core::request::Error::SerializeBody)?;
        self.collection.replace(name, parameters, body)
    }
}

impl LeaseGuard {
    /// Runs `work`, then gives the lease up. If the lease is lost first, drops `work` and returns `None`.
    pub async fn run<T>(self, work: impl Future<Output = T>) -> Option<T> {
        let (renewals, latest) = watch::channel(self.clone());
        // In a task of its own, so that it never waits for `work`.
        let renewing = AbortOnDropHandle::new(tokio::spawn(self.renew_until_lost(renewals)));
        let result = tokio::select! {
            // Polls this first, so that a process that was paused notices the loss before it works on.
            biased;
            () = until_lost(latest.clone()) => return None,
            result = work => result,
        };
        drop(renewing);
        // Deletes the lease, so that a successor need not wait. If that fails, it expires by itself.
        let last = latest.borrow().clone();
        let _ = tokio::time::timeout(Duration::from_secs(1), last.leases.delete(&last.lease.metadata)).await;
        Some(result)
    }

    /// From then on, another may be about to take the lease.
    fn deadline(&self) -> Instant {
        self.renewed + self.leases.duration * 2 / 3
    }

    /// Returns when another has taken the lease, or may be about to.
    async fn renew_until_lost(mut self, renewals: watch::Sender<Self>) {
        loop {
            let renewal = async {
                sleep(self.leases.duration / 5).await;
                self.leases.write(&self.claim, self.lease.metadata.clone()).await
            };
            match timeout_at(self.deadline(), renewal).await {
                Ok(Ok(renewed)) => {
                    renewals.send_replace(renewed.clone());
                    self = renewed;
                }
                Ok(Err(error)) if !error.is_conflict() => {}
                _ => return,
            }
        }
    }
}

/// Completes when the renewals have ended, or the last one's deadline has passed.
async fn until_lost(mut renewals: watch::Receiver<LeaseGuard>) {
    loop {
        let deadline = renewals.borrow_and_update().deadline();
        if !matches!(timeout_at(deadline, renewals.changed()).await, Ok(Ok(()))) {
            return;
        }
    }
}
