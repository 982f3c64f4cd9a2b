//! Which of a pod's containers do its work.

use super::profile::{Profile, StateFrom};
use crate::{
    api::ContainerRole,
    model::{Container, ContainerKind, ContainerPattern, Glob, Pod},
};

const MAIN_CONTAINERS: &str = "podherd.dev/main-container";
const SIDECARS: &str = "podherd.dev/sidecars";
/// Airflow adds it to any pod spec, whatever its labels, and reads it after the work is done.
const XCOM_SIDECAR: &str = "airflow-xcom-sidecar";

/// A pod's containers, each with its role. A pod with any regular container has a main one.
pub struct Roles<'a>(Vec<(&'a Container, ContainerRole)>);

impl<'a> Roles<'a> {
    pub(super) fn assign(pod: &'a Pod, profile: &Profile, known_sidecars: &[ContainerPattern]) -> Self {
        let is_helper = |container: &Container| {
            container.name == XCOM_SIDECAR || profile.never_stop.iter().any(|name| name.matches(&container.name))
        };
        let is_sidecar = |container: &Container| {
            pod.meta.annotations.list(SIDECARS).any(|name| name == container.name)
                || known_sidecars.iter().any(|sidecar| sidecar.matches(container))
        };
        let named = named_mains(pod, profile);
        let is_chosen = |container: &Container| match named.as_slice() {
            [] => !is_helper(container) && !is_sidecar(container),
            names => names.iter().any(|name| name.matches(&container.name)),
        };
        let exists = |name: &Glob| pod.regular_containers().any(|container| name.matches(&container.name));
        let all_are_main = !named.iter().all(exists) || !pod.regular_containers().any(is_chosen);

        let role = |container: &Container| match container.kind {
            ContainerKind::Init => ContainerRole::Init,
            ContainerKind::NativeSidecar => ContainerRole::NativeSidecar,
            ContainerKind::Regular if all_are_main || is_chosen(container) => ContainerRole::Main,
            ContainerKind::Regular if is_helper(container) => ContainerRole::Helper,
            ContainerKind::Regular => ContainerRole::Sidecar,
        };
        Self(pod.containers.iter().map(|container| (container, role(container))).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'a Container, ContainerRole)> {
        self.0.iter().copied()
    }

    pub fn having(&self, role: ContainerRole) -> impl Iterator<Item = &'a Container> {
        self.iter().filter(move |(_, other)| *other == role).map(|(container, _)| container)
    }

    pub fn mains(&self) -> impl Iterator<Item = &'a Container> {
        self.having(ContainerRole::Main)
    }
}

/// Empty where nothing names them.
fn named_mains(pod: &Pod, profile: &Profile) -> Vec<Glob> {
    let annotated = |annotation: &str| {
        let names: Vec<Glob> = pod.meta.annotations.list(annotation).map(|name| Glob(name.into())).collect();
        (!names.is_empty()).then_some(names)
    };
    annotated(MAIN_CONTAINERS).unwrap_or_else(|| match profile.state_from {
        StateFrom::Pod => vec![Glob("*".into())],
        StateFrom::Container if pod.is_container_set => Vec::new(),
        StateFrom::Container => {
            let from_scheduler = profile.main_container_annotation.as_deref().and_then(annotated);
            from_scheduler.unwrap_or_else(|| profile.main_containers.clone())
        }
    })
}
