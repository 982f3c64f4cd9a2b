//! Stopping the sidecars that keep a finished pod alive.
//!
//! `plan`, `ways`, `attempts` and `agenda` decide. `stop` acts on one pod, and `auto` finds the pods.

mod agenda;
mod attempts;
mod auto;
mod catalog;
mod config;
mod endpoint;
mod istio;
mod plan;
mod reason;
mod runs;
mod stats;
mod steps;
mod stop;
#[cfg(test)]
mod tests;
mod ways;

use std::sync::Arc;

use futures::StreamExt;

pub use self::{catalog::Catalog, config::Config, reason::SIDECAR_RESTARTS};
use self::{
    plan::{Plan, Subject},
    reason::POD_NOT_FOUND,
    runs::Runs,
    stop::Shutdown,
};
use crate::{
    api::{ShutdownSidecarRequest, ShutdownSidecarResponse},
    error::{Error, Result, Steps},
    herd::Herd,
    model::{Pod, check_dns_label, check_dns_subdomain},
};

/// Whether a shutdown may run commands in the pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exec {
    Allowed,
    Forbidden,
}

/// One cluster's sidecar shutdowns.
pub struct Sidecars {
    herd: Arc<Herd>,
    catalog: Arc<Catalog>,
    config: Config,
    runs: Runs,
}

impl Sidecars {
    pub fn start(herd: Arc<Herd>, catalog: Arc<Catalog>, config: &Config) -> Arc<Self> {
        let this = Arc::new(Self { herd: herd.clone(), catalog, config: config.clone(), runs: Runs::default() });
        if config.auto.enabled && herd.options.read_only {
            tracing::warn!(cluster = herd.name(), "this podherd is read-only, so it stops no sidecars automatically");
        } else if config.auto.enabled {
            let this = this.clone();
            herd.lifecycle.spawn_graceful(async move { this.herd.on_duty("sidecars", || this.free_pods()).await });
        }
        this
    }

    /// Once this has returned a stream, the shutdown goes on even if that is dropped.
    pub async fn shutdown(self: &Arc<Self>, request: ShutdownSidecarRequest) -> Result<Steps<ShutdownSidecarResponse>> {
        self.shutdown_with(request, Exec::Allowed).await
    }

    /// As `shutdown`, for a caller who may lack the right to exec in the pod.
    pub async fn shutdown_with(
        self: &Arc<Self>,
        request: ShutdownSidecarRequest,
        exec: Exec,
    ) -> Result<Steps<ShutdownSidecarResponse>> {
        let ShutdownSidecarRequest { namespace, pod_name, uid, containers, dry_run, .. } = request;
        check_dns_label(&namespace).map_err(|problem| Error::invalid("namespace", problem))?;
        check_dns_subdomain(&pod_name).map_err(|problem| Error::invalid("pod_name", problem))?;
        for name in &containers {
            check_dns_label(name).map_err(|problem| Error::invalid("containers", problem))?;
        }
        self.herd.require_namespace(&namespace)?;
        self.herd.health().borrow().require::<Pod>()?;

        let (pod, plan) = self.look(&namespace, &pod_name, &uid, &containers).await?;
        if dry_run {
            let steps: Vec<_> = steps::of_plan(&plan).chain([steps::done(&plan, true)]).map(Ok).collect();
            return Ok(futures::stream::iter(steps).boxed());
        }
        Ok(self.run(pod, plan, containers, exec))
    }

    /// Plans for the pod as the API server has it now. An empty `uid` fits any pod.
    async fn look(&self, namespace: &str, name: &str, uid: &str, wanted: &[String]) -> Result<(Pod, Plan)> {
        let missing = |detail| Error::not_found(POD_NOT_FOUND, format!("there is no pod {namespace}/{name}{detail}"));
        let (pod, manifest) = self.herd.api.get_with_manifest(namespace, name).await?.ok_or_else(|| missing(""))?;
        if !uid.is_empty() && uid != &*pod.meta.uid {
            return Err(missing(" with that UID; another pod has its name"));
        }
        let subject = Subject { pod: &pod, manifest: &manifest, roles: self.herd.roles(&pod), catalog: &self.catalog };
        let plan = subject.plan(wanted)?;
        Ok((pod, plan))
    }

    fn run(self: &Arc<Self>, pod: Pod, plan: Plan, wanted: Vec<String>, exec: Exec) -> Steps<ShutdownSidecarResponse> {
        self.runs.join(&self.herd.lifecycle, pod.meta.uid.clone(), (wanted.into_iter().collect(), exec), |reporter| {
            Shutdown { sidecars: self.clone(), pod, exec, reporter }.carry_out(plan)
        })
    }
}
