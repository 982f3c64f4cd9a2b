//! What other schedulers' pods say about themselves: their main containers, and their run IDs.
//!
//! Unlike a profile, a convention leaves a task's `profile` and `key` alone.

use serde::Deserialize;

use crate::model::{Glob, Pod, Selector};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Convention {
    /// A pod must match one of them.
    selectors: Vec<Selector>,
    /// Those of these that the pod has are its main containers.
    #[serde(default)]
    pub main_containers: Vec<Glob>,
    /// Where it has none of them, the first container is.
    #[serde(default)]
    pub else_first_container: bool,
    /// They become attributes of the same name.
    #[serde(default)]
    pub copy_labels: Vec<String>,
}

impl Convention {
    pub fn built_in() -> Result<Vec<Self>, String> {
        serde_saphyr::from_str(include_str!("conventions.yaml")).map_err(|error| error.to_string())
    }

    pub fn pod_labels(&self) -> impl Iterator<Item = &str> {
        self.selectors.iter().flat_map(Selector::keys).chain(self.copy_labels.iter().map(String::as_str))
    }

    pub fn matches(&self, pod: &Pod) -> bool {
        self.selectors.iter().any(|selector| selector.matches(&pod.meta.labels))
    }
}
