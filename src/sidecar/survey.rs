//! Finding the running tasks whose sidecars could not be stopped. Nothing is changed, and no sidecar is asked.

use std::{collections::HashMap, sync::Arc};

use super::{
    Sidecars,
    plan::{self, Input, ShutdownFailure, ShutdownReason, SidecarTarget, methods::Method},
};
use crate::{
    cluster::{Api, ApiError, Right},
    error::Result,
    model::{Feature, Features, Manifest, Pod},
    runner::TaskStatus,
};

/// Each takes a request to the API server.
const MAX_MANIFESTS: usize = 200;
const MAX_FINDINGS: usize = 200;

#[derive(Default)]
pub struct Survey {
    pub pods: usize,
    /// Judged by the cache alone, which has no args or env.
    pub partly_checked: usize,
    pub findings: Vec<Finding>,
    pub omitted: usize,
}

pub struct Finding {
    pub pod: Arc<Pod>,
    pub failure: ShutdownFailure,
    pub is_work_done: bool,
}

impl Sidecars {
    /// Surveys one namespace, or all that are watched. Its requests go through `api`, and so under that one's limit.
    pub async fn survey(&self, namespace: Option<&str>, api: &Api) -> Result<Survey> {
        self.view.health().borrow().require::<Pod>()?;
        let pods = self.pods_with_sidecars(namespace).await;
        let mut survey = Survey { pods: pods.len(), ..Survey::default() };
        let mut rights = OwnRights { api, features: self.view.features(), known: HashMap::new() };
        for (index, (is_work_done, pod)) in pods.into_iter().enumerate() {
            tokio::task::consume_budget().await;
            // A missing manifest can hide a problem, but makes none up.
            let mut manifest = Manifest::default();
            if index >= MAX_MANIFESTS {
                survey.partly_checked += 1;
            } else {
                match api.get_with_manifest(&pod.meta.namespace, &pod.meta.name).await? {
                    Some((current, read)) if current.meta.uid == pod.meta.uid => manifest = read,
                    _ => continue,
                }
            }
            let input = Input { pod: &pod, manifest: &manifest, roles: self.view.roles(&pod), catalog: &self.catalog };
            let failure = match input.outlook() {
                Ok(targets) => rights.lack(&pod.meta.namespace, &targets).await?,
                Err(failure) => Some(failure),
            };
            match failure {
                Some(_) if survey.findings.len() >= MAX_FINDINGS => survey.omitted += 1,
                Some(failure) => survey.findings.push(Finding { pod, failure, is_work_done }),
                None => {}
            }
        }
        Ok(survey)
    }

    /// Each with whether its work is done, and those first.
    async fn pods_with_sidecars(&self, namespace: Option<&str>) -> Vec<(bool, Arc<Pod>)> {
        let may_have_any = |pod: &&Arc<Pod>| pod.containers.len() > 1 && pod.deletion.is_none();
        let pods: Vec<Arc<Pod>> = match namespace {
            Some(namespace) => self.view.cache().pods.in_namespace(namespace).filter(may_have_any).cloned().collect(),
            None => self.view.cache().pods.iter().filter(may_have_any).cloned().collect(),
        };
        let mut found = Vec::new();
        for pod in pods {
            tokio::task::consume_budget().await;
            if self.view.task_status(&pod) != TaskStatus::NotATask && self.has_any_to_stop(&pod) {
                found.push((plan::require_work_done(&pod, &self.view.roles(&pod)).is_ok(), pod));
            }
        }
        found.sort_unstable_by(|(a_is_done, a), (b_is_done, b)| {
            (b_is_done, &a.meta.namespace, &a.meta.name).cmp(&(a_is_done, &b.meta.namespace, &b.meta.name))
        });
        found
    }
}

/// podherd's rights to reach into pods, each asked for once.
struct OwnRights<'a> {
    api: &'a Api,
    features: &'a Features,
    known: HashMap<Right, bool>,
}

impl OwnRights<'_> {
    /// Fails for the first sidecar none of whose methods podherd may use.
    async fn lack(&mut self, namespace: &str, targets: &[SidecarTarget]) -> Result<Option<ShutdownFailure>, ApiError> {
        let exec = self.features.require(Feature::SidecarExec);
        'targets: for target in targets {
            let (name, mut needed) = (&target.container.name, Vec::new());
            for method in &target.methods {
                let resource = match method {
                    Method::Exec { .. } if exec.is_err() => continue,
                    Method::Exec { .. } => "pods/exec",
                    Method::Post { .. } => "pods/portforward",
                };
                let right = Right::to("create", resource);
                if self.holds(right.clone()).await? || self.holds(right.within(namespace)).await? {
                    continue 'targets;
                }
                needed.push(resource);
            }
            needed.dedup();
            return Ok(Some(match exec {
                Err(off) if needed.is_empty() => ShutdownFailure::new(
                    ShutdownReason::NoWayToStop,
                    format!("only an exec can stop {name}, and {off}"),
                ),
                _ => {
                    let message = format!("{name} can't be stopped: podherd may not create {}", needed.join(" or "));
                    ShutdownFailure::new(ShutdownReason::ApiServerForbade, message)
                }
            }));
        }
        Ok(None)
    }

    async fn holds(&mut self, right: Right) -> Result<bool, ApiError> {
        if let Some(known) = self.known.get(&right) {
            return Ok(*known);
        }
        let is_held = self.api.review_own_access(&right).await?;
        self.known.insert(right, is_held);
        Ok(is_held)
    }
}
