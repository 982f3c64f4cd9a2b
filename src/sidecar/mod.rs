//! Stopping the sidecars that keep a finished pod alive.
//!
//! `plan` decides whether and how, with no I/O. `shutdown` carries a plan out on one pod, for any number of callers.
//! `auto` finds the pods to free unasked. `survey` finds those that could not be freed.

mod auto;
mod config;
mod plan;
mod shutdown;
mod stats;
mod survey;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use tonic::Code;

use self::{
    auto::AutoShutdown,
    plan::{Input, ShutdownPlan, shutdown_steps},
    shutdown::{RunKey, Runs, Shutdown},
};
pub use self::{
    config::{Catalog, SidecarConfig},
    plan::{ShutdownFailure, ShutdownReason, shutdown_steps::ShutdownStep},
    survey::Finding,
};
use crate::{
    cluster::Api,
    error::{Error, Result, Steps},
    lifecycle::Lifecycle,
    model::{Feature, Pod},
    runner::{Leader, View},
    task,
};

/// Whether a shutdown may run commands in the pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exec {
    Allowed,
    Forbidden,
}

/// The sidecars to stop. All names must have been validated.
#[derive(Clone, Debug)]
pub struct Selection {
    pub namespace: String,
    pub pod_name: String,
    /// Empty fits any pod of that name.
    pub uid: String,
    /// Empty means all of the pod's sidecars.
    pub containers: Vec<String>,
    /// Those that may hold the task's data first get time to end by themselves.
    pub let_flush: bool,
}

impl Selection {
    /// All sidecars of exactly this pod, with time to flush.
    pub fn all_of(pod: &Pod) -> Self {
        Self {
            namespace: pod.meta.namespace.to_string(),
            pod_name: pod.meta.name.to_string(),
            uid: pod.meta.uid.to_string(),
            containers: Vec::new(),
            let_flush: true,
        }
    }
}

/// One cluster's sidecar shutdowns.
pub struct Sidecars {
    view: View,
    api: Api,
    lifecycle: Lifecycle,
    catalog: Arc<Catalog>,
    config: SidecarConfig,
    runs: Runs,
}

impl Sidecars {
    /// Also starts automatic mode in the background, if that is configured.
    pub fn spawn(
        view: View,
        leader: Leader,
        api: Api,
        lifecycle: Lifecycle,
        catalog: Arc<Catalog>,
        config: &SidecarConfig,
    ) -> Arc<Self> {
        stats::declare();
        let this = Arc::new(Self { view, api, lifecycle, catalog, config: config.clone(), runs: Runs::default() });
        if config.auto.enabled && leader.is_read_only() {
            let cluster = this.view.name();
            tracing::warn!(cluster, "this podherd is read-only, so it stops no sidecars automatically");
        } else if config.auto.enabled && !this.view.features().sidecars {
            tracing::warn!(cluster = this.view.name(), "features.sidecars is off, so none is stopped automatically");
        } else if config.auto.enabled {
            let auto = AutoShutdown::new(this.clone());
            this.lifecycle.spawn_graceful(async move { leader.run_as_leader("sidecars", || auto.run()).await });
        }
        this
    }

    /// Stops the sidecars. Once this has returned a stream, the shutdown goes on even if that is dropped.
    pub async fn stop(self: &Arc<Self>, selection: Selection, exec: Exec) -> Result<Steps<ShutdownStep>> {
        self.view.features().require(Feature::Sidecars)?;
        self.require_watch(&selection.namespace)?;
        let (pod, plan) = self.plan(&selection).await?;
        Ok(self.run(pod, plan, selection, exec))
    }

    /// The steps that `stop` would plan. Changes nothing.
    pub async fn preview(&self, selection: &Selection) -> Result<Vec<ShutdownStep>> {
        self.require_watch(&selection.namespace)?;
        let (_, plan) = self.plan(selection).await?;
        Ok(shutdown_steps::of_dry_run(&plan, self.view.now()))
    }

    /// Whether the pod has a live sidecar that only ends if it is told to.
    pub fn has_any_to_stop(&self, pod: &Pod) -> bool {
        !plan::sidecars_to_stop(pod, &self.view.roles(pod), &self.catalog).is_empty()
    }

    /// How long those may take to end by themselves, before any is told to.
    pub fn flush_time(&self, pod: &Pod) -> Duration {
        plan::flush_time(&plan::sidecars_to_stop(pod, &self.view.roles(pod), &self.catalog), &self.catalog)
    }

    /// Whether the pod's task, as published, waits only for a helper that the kubelet ends after the sidecars.
    pub fn awaits_native_helper(&self, pod: &Pod) -> bool {
        if !plan::only_native_helper_remains(pod, &self.view.roles(pod)) {
            return false;
        }
        let Some(published) = self.view.task(&pod.meta.uid) else { return false };
        task::Reason::from(published.task().reason.as_str()) == task::Reason::WaitingForHelper
    }

    /// Fails unless the watch on the namespace's pods is current.
    fn require_watch(&self, namespace: &str) -> Result<()> {
        self.view.require_namespace(namespace)?;
        self.view.health().borrow().require::<Pod>()
    }

    /// Plans for the pod as the API server has it now.
    async fn plan(&self, selection: &Selection) -> Result<(Pod, ShutdownPlan)> {
        let Selection { namespace, pod_name, uid, containers, .. } = selection;
        let missing = |detail| {
            ShutdownFailure::new(ShutdownReason::PodNotFound, format!("there is no pod {namespace}/{pod_name}{detail}"))
        };
        let Some((pod, manifest)) = self.api.get_with_manifest(namespace, pod_name).await? else {
            return Err(missing("").into());
        };
        if !uid.is_empty() && **uid != *pod.meta.uid {
            return Err(missing(" with that UID; another pod has its name").into());
        }
        let input = Input { pod: &pod, manifest: &manifest, roles: self.view.roles(&pod), catalog: &self.catalog };
        let plan = input.plan(containers)?;
        Ok((pod, plan))
    }

    /// Carries the plan out in the background, or joins the run that is doing the same already.
    fn run(self: &Arc<Self>, pod: Pod, plan: ShutdownPlan, selection: Selection, exec: Exec) -> Steps<ShutdownStep> {
        let Selection { containers, let_flush, .. } = selection;
        let uid = pod.meta.uid.clone();
        let key = RunKey { containers: containers.into_iter().collect(), exec, let_flush };
        let work = |log| Shutdown { sidecars: self.clone(), pod, exec, let_flush, log }.carry_out(plan);
        self.runs.join(&self.lifecycle, uid, key, work).into_stream()
    }
}

impl ShutdownReason {
    pub fn is_of(self, error: &Error) -> bool {
        error.reason == self.into_str()
    }
}

impl From<ShutdownFailure> for Error {
    fn from(ShutdownFailure { reason, message }: ShutdownFailure) -> Self {
        let code = match reason {
            ShutdownReason::NoSuchContainer => return Self::invalid("containers", message),
            ShutdownReason::PodNotFound => Code::NotFound,
            ShutdownReason::ApiServerForbade | ShutdownReason::CallerForbidden => Code::PermissionDenied,
            ShutdownReason::CacheStale | ShutdownReason::QuitFailed => Code::Unavailable,
            ShutdownReason::QuitTimedOut | ShutdownReason::SidecarNotStarted | ShutdownReason::SidecarStillRunning => {
                Code::DeadlineExceeded
            }
            ShutdownReason::NoWayToStop
            | ShutdownReason::NotASidecar
            | ShutdownReason::QuitEndpointOff
            | ShutdownReason::SidecarRestarts
            | ShutdownReason::SidecarTooOld
            | ShutdownReason::SidecarUnknown
            | ShutdownReason::WorkNotDone => Code::FailedPrecondition,
        };
        Self::new(code, reason.into_str(), message)
    }
}
