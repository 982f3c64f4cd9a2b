//! The last word on whether a node is empty, which the cache can't have.

use std::collections::HashSet;

use super::{
    Drains,
    hold::{Hold, some_of},
    rules,
    scene::Scene,
};
use crate::{cluster::ApiError, model::Uid};

#[derive(Default)]
pub struct Emptiness {
    /// The pods that stay, and whose volumes are therefore in `staying_volumes`.
    asked: HashSet<Uid>,
    staying_volumes: HashSet<String>,
}

impl Emptiness {
    pub const VOLUMES: &str = "VolumesAttached";

    /// What is still on a node that the cache shows without pods to remove.
    pub async fn confirm(&mut self, drains: &Drains, scene: &Scene) -> Result<Option<Hold>, ApiError> {
        if let Some(hold) = self.attached_volumes(drains, scene).await? {
            return Ok(Some(hold));
        }
        let listing = drains.pods_on(&scene.node).await?;
        let left =
            listing.objects.iter().filter(|it| rules::exemption(it, scene.record.started, &drains.config).is_none());
        let left = left.map(|pod| format!("{}/{}", pod.meta.namespace, pod.meta.name));
        let unreadable = listing.unreadable.iter().map(|uid| format!("an unreadable pod with the UID {uid}"));
        let left = some_of(left.chain(unreadable));
        let hold = || Hold::new("Unconfirmed", format!("the API server has pods that podherd's watch lacks: {left}"));
        Ok((!left.is_empty()).then(|| hold().private()))
    }

    async fn attached_volumes(&mut self, drains: &Drains, scene: &Scene) -> Result<Option<Hold>, ApiError> {
        if !scene.record.options.wait_for_volumes || scene.node.volumes_attached.is_empty() {
            return Ok(None);
        }
        for pod in scene.residents.iter().map(|resident| &resident.pod).filter(|pod| !pod.phase.is_terminal()) {
            if !self.asked.contains(&pod.meta.uid) {
                self.staying_volumes.extend(drains.herd.api.csi_volumes_of(&pod.meta).await?);
                self.asked.insert(pod.meta.uid.clone());
            }
        }
        let attached =
            some_of(scene.node.volumes_attached.iter().filter(|it| !self.staying_volumes.contains(it.as_str())));
        let hold = || Hold::new(Self::VOLUMES, format!("wait_for_volumes waits for these to detach: {attached}"));
        Ok((!attached.is_empty()).then(|| hold().private()))
    }
}
