//! The handle for work that one replica at a time may do.

use std::time::Duration;

use super::Options;
use crate::{cluster::Leases, lifecycle::Lifecycle};

/// How long to wait after the API server has refused a Lease, as for a missing permission.
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(30);

/// Elects this replica for a piece of work, through a Lease.
#[derive(Clone)]
pub struct Leader {
    cluster: String,
    namespaces: Vec<String>,
    is_read_only: bool,
    leases: Leases,
    lifecycle: Lifecycle,
}

impl Leader {
    pub fn new(options: &Options, leases: Leases, lifecycle: Lifecycle) -> Self {
        Self {
            cluster: options.name.clone(),
            namespaces: options.namespaces.clone(),
            is_read_only: options.read_only,
            leases,
            lifecycle,
        }
    }

    pub fn leases(&self) -> &Leases {
        &self.leases
    }

    /// Whether this replica may change nothing in the cluster, and so must take no Lease.
    pub fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    /// Runs `work` whenever this replica holds the Lease for `job`, until the work ends or podherd does.
    pub async fn run_as_leader<F: Future<Output = ()>>(&self, job: &str, work: impl Fn() -> F) {
        let cluster = self.cluster.as_str();
        let lease = lease_name(job, &self.namespaces);
        while let Some(acquired) = self.lifecycle.unless_stopping(self.leases.acquire(&lease)).await {
            match acquired {
                Ok(guard) => {
                    tracing::info!(cluster, lease, "took the lease");
                    if guard.run(self.lifecycle.unless_stopping(work())).await.is_some() {
                        return;
                    }
                    tracing::warn!(cluster, lease, "lost the lease");
                }
                Err(error) => {
                    let error = error.to_string();
                    tracing::error!(cluster, lease, error, "cannot take the lease, so its work waits");
                    self.lifecycle.unless_stopping(tokio::time::sleep(RETRY_AFTER_REFUSAL)).await;
                }
            }
        }
    }
}

/// Names a job's Lease. Replicas that watch other namespaces do other work, so they get another name.
fn lease_name(job: &str, namespaces: &[String]) -> String {
    if namespaces.is_empty() {
        return format!("podherd-{job}");
    }
    let digest = ring::digest::digest(&ring::digest::SHA256, namespaces.join(",").as_bytes());
    let suffix: String = digest.as_ref().iter().take(5).map(|byte| format!("{byte:02x}")).collect();
    format!("podherd-{job}-{suffix}")
}

#[cfg(test)]
mod tests {
    use super::lease_name;

    /// During an upgrade, old and new replicas must contend for the same Lease.
    #[test]
    fn lease_names_stay_as_released() {
        assert_eq!(lease_name("sidecars", &[]), "podherd-sidecars");
        assert_eq!(lease_name("sidecars", &["a".into(), "b".into()]), "podherd-sidecars-1eb7c54d52");
    }
}
