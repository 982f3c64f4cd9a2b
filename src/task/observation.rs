//! One look at a task's pod.

use std::sync::Arc;

use jiff::Timestamp;

use super::{Profile, Roles, Rules, owner::Owner, template::Sources};
use crate::model::{Event, Node, Pod};

/// A pod and its surroundings at one moment, with the rules that apply to it.
pub struct Observation<'a> {
    pub sources: Sources<'a>,
    pub events: Vec<&'a Arc<Event>>,
    pub owner: Owner<'a>,
    /// This is the pod's last version.
    pub is_gone: bool,
    pub now: Timestamp,
    pub rules: &'a Rules,
    pub profile: &'a Profile,
    pub roles: Roles<'a>,
}

impl<'a> Observation<'a> {
    pub fn pod(&self) -> &'a Pod {
        self.sources.pod
    }

    pub fn node(&self) -> Option<&'a Node> {
        self.sources.node
    }
}
