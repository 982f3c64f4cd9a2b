//! Asks the API server whether a node is empty, since the cache can be behind.

use std::collections::HashSet;

use super::{
    Drains,
    plan::{
        input::NodeView,
        rules,
        wait::{Wait, WaitReason, some_of},
    },
};
use crate::{cluster::ApiError, model::Uid};

#[derive(Default)]
pub struct Emptiness {
    /// The pods that stay, and whose volumes are therefore in `staying_volumes`.
    asked: HashSet<Uid>,
    staying_volumes: HashSet<String>,
}

impl Emptiness {
    /// What is still on a node that the cache shows without pods to remove.
    pub async fn confirm(&mut self, drains: &Drains, view: &NodeView) -> Result<Option<Wait>, ApiError> {
        if let Some(wait) = self.attached_volumes(drains, view).await? {
            return Ok(Some(wait));
        }
        let found = drains.read_pods_on(&view.node).await?;
        let left = found.pods.iter().filter(|pod| rules::skip(pod, view.record.started, &drains.config).is_none());
        let left = left.map(|pod| format!("{}/{}", pod.meta.namespace, pod.meta.name));
        let unreadable = found.unreadable.iter().map(|uid| format!("an unreadable pod with the UID {uid}"));
        let left = some_of(left.chain(unreadable));
        if left.is_empty() {
            return Ok(None);
        }
        let message = format!("the API server has pods that podherd's watch lacks: {left}");
        Ok(Some(Wait::new(WaitReason::Unconfirmed, message).leader_only()))
    }

    async fn attached_volumes(&mut self, drains: &Drains, view: &NodeView) -> Result<Option<Wait>, ApiError> {
        if !view.record.options.wait_for_volumes || view.node.volumes_attached.is_empty() {
            return Ok(None);
        }
        for pod in view.pods.iter().map(|it| &it.pod).filter(|pod| !pod.phase.is_terminal()) {
            if !self.asked.contains(&pod.meta.uid) {
                self.staying_volumes.extend(drains.api.csi_volumes_of(&pod.meta).await?);
                self.asked.insert(pod.meta.uid.clone());
            }
        }
        let attached =
            some_of(view.node.volumes_attached.iter().filter(|it| !self.staying_volumes.contains(it.as_str())));
        if attached.is_empty() {
            return Ok(None);
        }
        let message = format!("wait_for_volumes waits for these to detach: {attached}");
        Ok(Some(Wait::new(WaitReason::VolumesAttached, message).leader_only()))
    }
}
